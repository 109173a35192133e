"""Which actors a change to the configuration restarts, and which commit they are all given."""

from types import SimpleNamespace

import pytest
from ray.serve._private.build_app import build_app as build_deployments
from ray.serve._private.config import DeploymentConfig
from ray.serve._private.deploy_utils import get_deploy_args

from cluster import build_app
from cluster.config import Config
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
        found[each.name] = DeploymentConfig.from_proto_bytes(
            parts["deployment_config_proto_bytes"]
        ).version
    return found


@pytest.mark.parametrize(
    ("change", "restarted"),
    [
        ({"models": MODELS | {"more": {"model": "/models/more"}}}, {"Gateway"}),
        ({"models": {"chat": CHAT}}, {"Gateway"}),
        ({"models": MODELS | {"chat": CHAT | {"adapters": {"a": "/a"}, "replicas": 3}}}, set()),
        ({"models": MODELS | {"chat": CHAT | {"model": "/other"}}}, {"Gateway", "Worker-chat"}),
        ({"gap_ms": 20}, set()),
        ({"api_keys": [{"key": "another"}]}, {"Gateway"}),
        ({"chunk_size": 64}, {"Worker-chat", "Worker-acme_embed"}),
    ],
)
def test_a_change_restarts_only_the_actors_that_it_concerns(change, restarted, monkeypatch):
    monkeypatch.setattr("ray.get_runtime_context", lambda: SimpleNamespace(get_job_id=str))
    args = {"models": MODELS, "api_keys": [{"key": "one"}]}
    before, after = versions("1", **args), versions("2", **args | change)
    assert {name for name in before.keys() & after if before[name] != after[name]} == restarted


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
