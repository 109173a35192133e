import re

import pytest
from pydantic import BaseModel

from actors import settings
from benchmarks.harness.servers import ROOT
from cluster import config
from cluster.config import Config, ConfigError, WorkerGroup, validate
from cluster.config_file import read_config


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"gap_mss": 5}, "gap_mss: no such setting"),
        ({"limits": {"n": 0}}, "limits.n: Input should be greater than 0"),
        ({"gap_ms": float("nan")}, "gap_ms"),
        ({"version": 2}, "version"),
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
    assert Config(vllm_args=["-tp", "1"]).devices_per_replica(WorkerGroup(vllm_args=flags)) == 4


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
        ("api-key:", "must be a key"),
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


def test_the_manual_has_every_key_with_its_description():
    manual = (ROOT / "docs/configuration.md").read_text()
    named = [*vars(config).values(), *vars(settings).values()]
    sections = {s for s in named if isinstance(s, type) and issubclass(s, BaseModel)}
    sections.remove(settings.TargetSettings)  # `Config` inherits its keys.
    fields = [(name, f.description) for s in sections for name, f in s.model_fields.items()]
    assert sorted(re.findall(r"^\| `(\w+)` \|.*\| (.*) \|$", manual, re.M)) == sorted(fields)
