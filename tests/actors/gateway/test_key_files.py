import pytest

from actors.gateway.errors import ApiError
from actors.gateway.key_files import KeyFiles
from actors.settings import ApiKey, StartupError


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


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not a list"),
        ("- {key: s3cret", "not YAML"),
        ("- {key:s3cret}", "key 1"),
        ("[{key: a}, {key: s3cret, weight: 0}]", "key 2"),
    ],
)
def test_a_broken_list_stops_a_start_but_leaves_a_running_gateway_its_keys(
    tmp_path, caplog, text, cause
):
    (file := tmp_path / "keys.yaml").write_text("- key: good")
    keys = KeyFiles([], str(file))
    file.write_text(text)
    assert accepted(keys, "good", "s3cret") == ["good"]
    with pytest.raises(StartupError, match=cause) as caught:
        KeyFiles([], str(file))
    assert "s3cret" not in str(caught.value) + caplog.text
