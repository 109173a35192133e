"""Which actors a change to the configuration restarts, and which commit they are all given."""

import re
from types import SimpleNamespace

import pytest
from ray.serve._private.build_app import build_app as build_deployments
from ray.serve._private.config import DeploymentConfig
from ray.serve._private.deploy_utils import get_deploy_args

from actors.config.settings import Limits, Timeouts
from benchmarks.harness.servers import ROOT
from cluster import build_app
from cluster.config import Config, Model, WorkerGroup
from cluster.identity import pinned

CHAT = {"model": "/models/chat", "vllm_args": ["--enable-lora"]}
MODELS = {"chat": CHAT, "acme/embed": {"model": "/models/embed"}}


def versions(stamp, **args):
    """As Serve's controller works them out, with its own `stamp` for the whole application."""
    found = {}
    for each in build_deployments(build_app(args), name="paceline").deployments:
        parts = get_deploy_args(
            each.name,
            each._replica_config,
            deployment_config=each._deployment_config,
            version=stamp,
        )
        config = DeploymentConfig.from_proto_bytes(parts["deployment_config_proto_bytes"])
        found[each.name] = config.version, repr(each.ray_actor_options)
    return found


@pytest.mark.parametrize(
    ("change", "restarted"),
    [
        ({"models": MODELS | {"more": {"model": "/models/more"}}}, {"Gateway"}),
        ({"models": {"chat": CHAT}}, {"Gateway"}),
        ({"models": MODELS | {"chat": CHAT | {"adapters": {"a": "/a"}, "replicas": 3}}}, set()),
        ({"models": MODELS | {"chat": CHAT | {"model": "/other"}}}, {"Gateway", "Worker-chat"}),
    ],
)
def test_a_change_restarts_only_the_actors_that_it_concerns(change, restarted, monkeypatch):
    monkeypatch.setattr("ray.get_runtime_context", lambda: SimpleNamespace(get_job_id=str))
    args = {"models": MODELS, "api_keys": [{"key": "one"}]}
    before, after = versions("1", **args), versions("2", **args | change)
    assert {name for name in before.keys() & after if before[name] != after[name]} == restarted


# Another value for each setting. Numbers that are not here are raised by one.
CHANGES = {
    **{"model": "/other", "vllm_args": ["--enable-lora", "--seed", "1"], "adapters": {"a": "/a"}},
    **{"aliases": {"b": CHAT["model"]}, "classes": {"c": {}}, "host": "::", "host_cache": "off"},
    **{"api_keys": [{"key": "k"}], "api_keys_file": "/k", "cache_scope": "all", "speech": True},
    **{"metrics_key_env": "K", "request_log": "/log", "device": "gpu", "resources": {"r": 1}},
    **{"steady_decode": False, "token_major_mrope": True, "accelerator_type": "H100"},
    **{"models": MODELS | {"more": {"model": "/more"}}, "groups": {"default": {}, "more": {}}},
    **{"autoscaling": {"min_replicas": 0, "max_replicas": 2}, "memory_bytes": 2**30},
}
LEVELS = {"": Config, "limits.": Limits, "timeouts.": Timeouts, "model.": Model}
LEVELS |= {"group.": WorkerGroup}


def restart_table():
    """What the manual says that each setting restarts, under the names that `LEVELS` gives."""
    text = (ROOT / "docs/deployment.md").read_text().partition("| Restarts | Settings |\n")[2]
    rows = [row.split("|")[1:3] for row in text.partition("\n\n")[0].splitlines()[1:]]
    kinds = "Admission", "Gateway", "Worker"
    return [
        (setting, {kind for kind in kinds if kind.lower() in restarts.lower()})
        for restarts, settings in rows
        for setting in re.findall(r"`(\S+)`", settings)
    ]


def test_the_manual_s_table_of_restarts_has_each_setting_once():
    settings = {level + name for level, kind in LEVELS.items() for name in kind.model_fields}
    assert sorted(dict(restart_table())) == sorted(settings - {"version", "limits", "timeouts"})
    assert len(dict(restart_table())) == len(restart_table())


@pytest.mark.parametrize(("setting", "restarted"), restart_table())
def test_a_setting_restarts_what_the_manual_says(setting, restarted, monkeypatch):
    monkeypatch.setattr("ray.get_runtime_context", lambda: SimpleNamespace(get_job_id=str))
    level, dot, name = setting.rpartition(".")
    default = LEVELS[level + dot].model_fields[name].default
    change = {name: CHANGES[name] if name in CHANGES else (default or 1) + 1}
    args = {"models": MODELS} if level == "model" or name == "models" else CHAT | {"replicas": 1}
    nested = {
        "": change,
        "model": {"models": MODELS | {"chat": CHAT | change}},
        "group": {"groups": {"default": change}},
    }
    before, after = (
        versions("1", **args),
        versions("2", **args | nested.get(level, {level: change})),
    )
    changed = [name for name in before.keys() & after if before[name] != after[name]]
    assert {name.partition("-")[0] for name in changed} == restarted
    assert "Worker-acme_embed" not in changed


def test_new_weights_in_the_same_folder_restart_its_workers_and_the_gateways(monkeypatch, tmp_path):
    monkeypatch.setattr("ray.get_runtime_context", lambda: SimpleNamespace(get_job_id=str))
    seen = []
    for weights in b"old", b"new":
        (tmp_path / "model.safetensors").write_bytes(weights)
        seen.append(versions("1", model=str(tmp_path)).items())
    assert {name for name, _ in seen[0] - seen[1]} == {"Gateway", "Worker"}


def test_every_actor_is_given_the_commit_in_this_machine_s_cache(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for name, file in ("m", "config"), ("t", "tokenizer_config"), ("l", "adapter_config"):
        repository = tmp_path / f"models--acme--{name}"
        (snapshot := repository / "snapshots" / f"commit-{name}").mkdir(parents=True)
        (snapshot / f"{file}.json").write_text("{}")
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(snapshot.name)
    flags = ["--enable-lora", "--tokenizer", "acme/t"]
    model = pinned(Config(model="acme/m", vllm_args=flags, adapters={"a": "acme/l", "b": "/b"}))
    assert model.vllm_args[3:] == ["--tokenizer-revision", "commit-t", "--revision", "commit-m"]
    assert model.adapters == {"a": "acme/l@commit-l", "b": "/b"}
