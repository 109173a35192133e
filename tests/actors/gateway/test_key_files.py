import pytest

from actors.api.errors import ApiError
from actors.config.settings import ApiKey, StartupError
from actors.gateway import key_files
from actors.gateway.key_files import KeyFiles


def accepted(keys, *offers):
    def accepts(offer):
        try:
            return bool(keys.keyring.identify({"x-api-key": offer}))
        except ApiError:
            return False

    keys.reread()
    return [offer for offer in offers if accepts(offer)]


@pytest.mark.parametrize("saved", [b"old", b"old\n", b"\xef\xbb\xbfold\r\n"])
def test_a_key_follows_its_file_and_a_missing_one_lets_nobody_in(tmp_path, saved):
    (file := tmp_path / "key").write_bytes(saved)
    keys = KeyFiles([ApiKey(file=str(file))], None)
    assert accepted(keys, "old", "new", "") == ["old"]
    file.write_text("new")
    assert accepted(keys, "old", "new", "") == ["new"]
    file.unlink()
    assert accepted(keys, "old", "new", "") == []
    assert accepted(KeyFiles([ApiKey(file=str(file))], None), "new", "") == []


def test_keys_follow_their_list_and_an_empty_one_lets_nobody_in(tmp_path):
    (file := tmp_path / "keys.yaml").write_text("- {key: 0123, tokens_per_minute: 5, tenant: null}")
    keys = KeyFiles([], str(file))
    quota = keys.keyring.identify({"x-api-key": "0123"}).quota

    file.write_text("[{key: new}, {key: 0123, tokens_per_minute: 5}]")
    assert accepted(keys, "0123", "new", "83") == ["0123", "new"]
    assert keys.keyring.identify({"x-api-key": "0123"}).quota == quota
    file.write_text("[]")
    assert accepted(keys, "0123", "new", "") == []


def faults(keys):
    return " ".join(map(str, keys.keyring.faults()))


@pytest.mark.parametrize(
    ("text", "left", "cause"),
    [
        ("", [], "has no keys"),
        ("# - key: kept\n# - key: gone", [], "has no keys"),
        (None, [], "No such file"),
        ("- key: kept\n# - key: gone\n- {key: s3cret", ["kept"], "at line"),
        ("- {key: 'kept', tenant: gone} # key: gone\n\t- {key: s3cret}", ["kept"], "at line 2"),
        ('[{"key":"kept"}, {"key": "gone-2"}', ["kept"], "at line"),
        ("- key: kept\n  key: s3cret", ["kept"], "line 2 repeats `key`"),
        ("api_keys:\n  - key: kept", ["kept"], "not a list"),
    ],
)
def test_a_broken_list_stops_a_start_and_keeps_only_the_keys_that_it_still_has(
    tmp_path, text, left, cause
):
    (file := tmp_path / "keys.yaml").write_text("- key: kept\n- key: gone")
    keys = KeyFiles([], str(file))
    file.unlink() if text is None else file.write_text(text)
    assert accepted(keys, "kept", "gone", "s3cret", "") == left
    assert keys.keyring.visible_tenants({"x-api-key": "kept"}) is not None
    with pytest.raises(StartupError, match=cause) as caught:
        KeyFiles([], str(file))
    assert str(caught.value) == faults(keys) and "s3cret" not in faults(keys)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("{key: s3cret, name: ads, wieght: 2}", "2 (ads) cannot be used: wieght: no such setting"),
        ("{kye: s3cret}", "kye: no such setting"),
        ("{key: s3cret, weight: 0}", "weight: Input should be greater"),
        ("{key: s3cret, classes: [nightlu]}", "the class nightlu"),
        ("{key: s3cret}\n- {key: s3cret, tenant: b}", "listed twice"),
        ("{key: s3cret, name: a}\n- {key: other, name: a}", "the same name"),
        ("{key: ''}", "`key` is empty"),
        ("{env: UNSET_KEY}", "(UNSET_KEY) cannot be used"),
        ("{key:s3cret}", "{key: KEY}"),
        ("{key: k, s3cret}", "{key: KEY}"),
        ("s3cret: search", "{key: KEY}"),
        ("s3cret", "{key: KEY}"),
    ],
)
def test_a_bad_entry_is_refused_by_name_and_hides_no_other_change(tmp_path, entry, cause):
    (file := tmp_path / "keys.yaml").write_text("- key: gone\n- key: s3cret")
    running = KeyFiles([], str(file))
    file.write_text(f"- key: new\n- {entry}")
    for keys in running, KeyFiles([], str(file)):
        keys.keyring.class_names = lambda: ["default", "nightly"]
        assert accepted(keys, "new", "gone", "s3cret") == ["new"]
        assert cause in faults(keys) and "s3cret" not in faults(keys)
        assert keys.keyring.visible_tenants({"x-api-key": "new"}) is not None
    file.write_text("- key: s3cret")
    assert (accepted(running, "s3cret"), faults(running)) == (["s3cret"], "")


def test_a_key_works_as_soon_as_the_cluster_has_its_class(tmp_path):
    (file := tmp_path / "keys.yaml").write_text("- {key: k, classes: [nightly]}")
    keys, classes = KeyFiles([], str(file)), ["default"]
    keys.keyring.class_names = lambda: classes
    assert accepted(keys, "k") == []
    classes.append("nightly")
    assert (accepted(keys, "k"), faults(keys)) == (["k"], "")


def test_files_that_have_not_changed_are_not_parsed_again(tmp_path, monkeypatch):
    monkeypatch.setattr(key_files, "SETTLED_S", -1)
    (secret := tmp_path / "key").write_text("old")
    (file := tmp_path / "keys.yaml").write_text(f"- key: k\n- file: {secret}")
    keys = KeyFiles([], str(file))
    monkeypatch.delattr(key_files, "parse_yaml")
    assert not keys.reread()
    secret.write_text("rotated")
    assert accepted(keys, "k", "old", "rotated") == ["k", "rotated"]
