"""What a release offered and stored still works. tests/deploy/test_live.py has the live parts."""

import dataclasses
import json

import pytest
import typer
import yaml
from pydantic import SecretStr
from ray.serve.schema import ServeDeploySchema

from cluster.cli import app
from cluster.config import validate
from cluster.config_file import read_config
from cluster.planning.profiles import load_profile
from cluster.planning.traces.reader import read_trace
from tests.deploy.chart import built, render
from tests.released.names import RELEASES, offered


def files(pattern):
    found = [file for release in RELEASES for file in sorted(release.glob(pattern))]
    assert found
    return pytest.mark.parametrize("file", found, ids=lambda file: "/".join(file.parts[-2:]))


def assert_within(stored, loaded):
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_within(value, loaded[key])
    elif isinstance(stored, list):
        for pair in zip(stored, loaded, strict=True):
            assert_within(*pair)
    else:
        assert stored == (loaded.get_secret_value() if isinstance(loaded, SecretStr) else loaded)


@files("config.yaml")
def test_a_configuration_loads_whole(file):
    assert_within(yaml.safe_load(file.read_text()), validate(read_config(file)).model_dump())


@files("profile.json")
def test_an_exported_profile_loads_whole(file):
    stored = json.loads(file.read_text())
    profile = load_profile(str(file))
    assert stored.pop("device") in profile.source
    del stored["version"], stored["memory_bytes"]
    assert_within(stored, dataclasses.asdict(profile))


@files("requests.jsonl")
def test_a_request_log_gives_the_planner_every_request_that_was_served(file):
    lines = [json.loads(line) for line in file.read_text().splitlines()]
    fields = "prompt_tokens", "completion_tokens", "cached_tokens", "tenant", "class"
    served = [tuple(line[name] for name in fields) for line in lines if line["status"] == 200]
    assert served == [
        (r.prompt_tokens, r.output_tokens, r.cached_tokens, r.tenant, r.service_class)
        for r in read_trace(file).workload.requests
    ]


@files("serve/*.yaml")
def test_a_serve_file_builds_the_deployments_that_it_names(file):
    config = yaml.safe_load(file.read_text())
    ServeDeploySchema.model_validate(config)
    (application,) = config["applications"]
    assert {part["name"] for part in application["deployments"]} == built(application).keys()


@files("values/*.yaml")
def test_chart_values_give_a_cluster_behind_the_same_service(file):
    values = yaml.safe_load(file.read_text())
    release = render(**values)
    application = release.application
    assert {part["name"] for part in application["deployments"]} == built(application).keys()
    (service,) = release.all("Service")
    assert service["metadata"]["name"] == "llm-paceline"
    assert service["spec"]["ports"][0]["port"] == values.get("service", {}).get("port", 8000)
    assert [key.get("tenant") for key in release.keys] == [
        key.get("tenant") for key in values.get("api_keys", [])
    ]


@files("offered.yaml")
def test_the_commands_keep_their_flags(file):
    names, commands = offered(file.parent), typer.main.get_command(app).commands
    for command, flags in names["flags"].items():
        options = commands[command].params
        assert set(flags) <= {flag for o in options for flag in (*o.opts, *o.secondary_opts)}
