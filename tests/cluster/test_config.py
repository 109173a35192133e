import re

import pytest
from pydantic import BaseModel

from actors.config import settings
from benchmarks.harness.servers import ROOT
from cluster import build_app, config
from cluster.config import Config, ConfigError, WorkerGroup, validate
from cluster.config_file import read_config


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"gap_mss": 5}, "gap_mss: no such setting"),
        ({"limits": {"n": 0}}, "limits.n: Input should be greater than 0"),
        ({"gap_ms": float("nan")}, "gap_ms"),
        ({"version": 2}, "version"),
        ({"speech": {"chunk_size": 9}}, "speech.chunk_size: no such setting"),
        ({"speech": True, "models": {"a": {"model": "b"}}}, "`speech` belongs inside"),
        ({"host_cache": 200}, "a size with its unit"),
        ({"groups": {"H 100": {}}}, "groups.H 100"),
        ({"groups": {"a": {}, "b": {}}}, "a needs `replicas`"),
        ({"groups": {"a": {"autoscaling": {"min_replicas": 3, "max_replicas": 2}}}}, "above"),
        ({"vllm_args": ["-tp", "two"]}, "whole number"),
        ({"vllm_args": ["--api-key s3cret"]}, "separate words"),
        ({"vllm_args": ["--api-key", "--enforce-eager"]}, "needs a key"),
        ({"groups": {"a": {"vllm_args": ["--api_key=s3cret"]}}}, "`api_keys`"),
        ({"classes": {"default": {"gap_ms": 9}}}, "top-level"),
        ({"classes": {"flex": {"gap_ms": 9}}}, "always best-effort"),
        ({"classes": {"a": {"gap_ms": 9, "best_effort": True}}}, "has no `gap_ms`"),
        ({"api_keys": [{"key": "s3cret", "classes": ["gold"]}]}, "key 1 names the class gold"),
        ({"model": "a", "models": {"b": {"model": "c"}}}, "`model` belongs inside"),
        ({"models": {"a/b": {"model": "c"}, "a_b": {"model": "d"}}}, "would have the name"),
        ({"models": {"a": {"model": "c", "vllm_args": ["--api-key", "s3cret"]}}}, "`api_keys`"),
        ({"adapters": {"a": "/a"}}, "need --enable-lora"),
        ({"api_keys": ["s3cret"]}, "api_keys.0"),
        ({"api_keys": [{"key:s3cret": None}]}, "{key: KEY}"),
        ({"api_keys": [{"key": "s3cret", "env": "KEY"}]}, "either `key` or `env`"),
        ({"api_keys": [{"key": "s3cret"}] * 2}, "listed twice, as API keys 1 and 2"),
        ({"api_keys": [{"key": " "}]}, "`key` is empty"),
        ({"vllm_args": ["--api-key", ""]}, "--api-key in `vllm_args` is empty"),
        ({"api_keys": [{"key": 83}]}, "api_keys.0.key: write it in quotes"),
        ({"api_keys": [{"key": "s3cret", "tenant": 83}]}, "tenant: write it in quotes"),
        ({"vllm_args": ["--revision", 42798]}, "vllm_args.1: write it in quotes"),
        ({"vllm_args": ["--api-key", "s3cret", 83]}, "vllm_args.2: write it in quotes"),
    ],
)
def test_a_fault_is_named_and_no_key_is_shown(values, message):
    with pytest.raises(ConfigError, match=re.escape(message)) as caught:
        validate(values)
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize(
    "flags",
    [["-tp", "4"], ["--tensor_parallel_size=4"], ["--tensor-parallel-size", "2", "-pp", "2"]],
)
def test_a_replica_s_devices_are_read_from_vllm_s_flags(flags):
    assert Config(vllm_args=["-tp", "1"]).layout(WorkerGroup(vllm_args=flags)).devices == 4


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"vllm_args": ["-tp", "4", "--nnodes", "3"]}, "--nnodes 3 does not divide"),
        ({"vllm_args": ["-tp", "2", "-dp", "3", "--nnodes", "2"]}, "--nnodes 2 does not divide"),
        ({"vllm_args": ["-dp", "8", "-dpl", "3"]}, "-local must divide"),
        ({"vllm_args": ["-dp", "2", "-ep"], "speech": True}, "one rank on one node"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(settings, named):
    with pytest.raises(ConfigError, match=named):
        validate(settings)


def test_a_file_for_vllm_serve_is_read_as_its_flags(tmp_path):
    (path := tmp_path / "vllm.yaml").write_text(
        "model: a/b\nport: 9\nmax-model-len: 512\nenable_prefix_caching: false\n"
        "served-model-name: [x, y]\nhf-overrides: {k: 1}\napi-key: 123\n"
    )
    loaded = validate(read_config(path))
    assert (loaded.model, loaded.port) == ("a/b", 9)
    assert loaded.api_keys[0].key.get_secret_value() == "123"
    assert loaded.vllm_args == [
        *("--max-model-len", "512", "--no-enable-prefix-caching"),
        *("--served-model-name", "x", "y", "--hf-overrides", '{"k": 1}'),
    ]


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("api-key: [k1, k2]", ["k1", "k2"]),
        ("api_k: k1", ["k1"]),
        ("api-key: [0123, 1.50, no]", ["0123", "1.50", "no"]),
        ("api_keys: [{key: 0123}]\napi_key: k2", ["0123", "k2"]),
        ("version: 1\nvllm_args: [--api_key, k1, k2, --api-k=k3]", ["k1", "k2", "k3"]),
    ],
)
def test_every_key_in_a_file_is_a_key_as_typed_and_none_reaches_vllm(tmp_path, text, keys):
    (path := tmp_path / "c.yaml").write_text(text)
    loaded = validate(read_config(path))
    assert ([key.reveal() for key in loaded.api_keys], loaded.vllm_args) == (keys, [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("api-key:", "`api-key` is empty"),
        ('api_key: ""', "`api_key` is empty"),
        ("api-key: []", "`api-key` is empty"),
        ("api-keys:", "api_keys is empty"),
        ("api_keys_file:", "api_keys_file is empty"),
        ("version: 1\napi_keys: []", "api_keys is empty"),
        ("version: 1\napi_keys_file:", "api_keys_file is empty"),
        ("api_keys:\n- key: s3cret\n  key: s3cret2", "line 3 repeats `key`"),
        ("adapters:\n  1: a\n  '1': b", "line 3 repeats a name"),
        ("a: &a {b: 1}\nc:\n  <<: *a\n  d: 1\n  d: 2", "line 5 repeats `d`"),
        ("max-model-len: 1\nmax_model_len: 2", "`max_model_len` twice"),
        ("api-key: !vault s3cret", "line 1"),
        ("api-key: *s3cret", "line 1"),
        ("a: 1\n---\nb: 2", "line 2"),
        ("a: &a [*a]", "only text, lists"),
        ("a: !!set {b}", "only text, lists"),
        ("%YAML 1.7\n---\na: b", "only text, lists"),
        ("a: \0", "UTF-8"),
        (None, "Cannot read"),
        ("a: 1\nkey: [s3cret", "line 2"),
        ("- a", "key: value"),
    ],
)
def test_an_unreadable_file_says_why(tmp_path, text, message):
    if text is not None:
        (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message) as caught:
        read_config(tmp_path / "c.yaml")
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_names_and_flags_stay_as_typed(tmp_path, encoding):
    words = ["--enable-lora", "--revision", "0123456", "1.10", "no", "2026-13-45", "12:30", "="]
    text = (
        f"version: 1\nreplicas: 2\nsteady_decode: no\nvllm_args: [{', '.join(words)}]\n"
        "adapters: {1.10: ./new, 1.1: ./old, no: ./é}\napi_keys: [{key: 1e3, tenant: 0123}]\n"
    )
    (path := tmp_path / "c.yaml").write_text(text, encoding, newline="\r\n")
    loaded = validate(read_config(path))
    assert (loaded.vllm_args, loaded.replicas, loaded.steady_decode) == (words, 2, False)
    assert loaded.adapters == {"1.10": "./new", "1.1": "./old", "no": "./é"}
    assert [(key.reveal(), key.tenant) for key in loaded.api_keys] == [("1e3", "0123")]
    path.write_text("version: 1\nreplicas: yes")
    with pytest.raises(ConfigError, match="replicas: Input should be a valid integer"):
        validate(read_config(path))


def test_in_a_file_for_vllm_only_switches_and_json_have_types(tmp_path):
    (path := tmp_path / "c.yaml").write_text(
        "revision: 0123456\nserved-model-name: no\nenforce-eager: yes\ndtype: 'false'\n"
        "max-model-len: 1_000\nhf-overrides: {a: 1.10, b: '2', c: [off, 0123, 1e-5], d: null}\n"
    )
    assert read_config(path)["vllm_args"] == [
        *("--revision", "0123456", "--served-model-name", "no", "--enforce-eager"),
        *("--dtype", "false", "--max-model-len", "1_000", "--hf-overrides"),
        '{"a": 1.1, "b": "2", "c": [false, "0123", 1e-05], "d": null}',
    ]


@pytest.mark.parametrize("args", [{"api_keys": []}, {"api_keys": None}, {"api_keys_file": None}])
def test_empty_keys_in_a_serve_file_open_nothing(args):
    with pytest.raises(ConfigError, match="is empty"):
        build_app(args)


def test_a_cache_that_would_mix_tenants_needs_one_scope_for_all():
    flags = ["--kv-transfer-config", '{"kv_connector": "HF3FSKVConnector"}']
    values = {"api_keys": [{"key": "a"}, {"key": "b"}], "vllm_args": flags}
    with pytest.raises(ConfigError, match="cache_scope"):
        validate(values)
    assert validate(values | {"cache_scope": "all"}).vllm_args == flags


def test_the_manual_has_every_key_with_its_description():
    manual = (ROOT / "docs/configuration.md").read_text()
    named = [*vars(config).values(), *vars(settings).values()]
    sections = {s for s in named if isinstance(s, type) and issubclass(s, BaseModel)}
    sections.remove(settings.TargetSettings)  # `Config` inherits its keys.
    sections.remove(config.Group)  # As does `WorkerGroup`.
    fields = [(name, f.description) for s in sections for name, f in s.model_fields.items()]
    assert sorted(re.findall(r"^\| `(\w+)` \|.*\| (.*) \|$", manual, re.M)) == sorted(fields)
