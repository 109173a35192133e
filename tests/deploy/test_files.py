"""What can be checked of deploy/ with nothing running."""

import json
import re
import tomllib

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from actors.autoscaling import POLICY
from benchmarks.harness.servers import ROOT
from cluster.config import DEFAULT_MODEL
from deploy.__main__ import CHART, DEPLOY, generated
from tests.deploy.chart import built, program, run

ALERTS = yaml.safe_load((DEPLOY / "prometheus" / "alerts.yaml").read_text())["groups"][0]["rules"]
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()


def test_generated_files_are_current():
    stale = [path.name for path, text in generated().items() if path.read_text() != text]
    assert not stale, "Run `make generate`."


@pytest.mark.parametrize(
    ("name", "gpus"),
    [
        ("cpu", {"Worker": 0}),
        ("gpu", {"Worker": 1}),
        ("omni", {"Worker": 2, "Speaker": 1}),
        ("mixed", {"Worker-h100": 2, "Worker-a100": 4}),
    ],
)
def test_serve_config_builds_the_deployments_that_it_names(name, gpus):
    config = yaml.safe_load((DEPLOY / "serve" / f"{name}.yaml").read_text())
    ServeDeploySchema.model_validate(config)
    (application,) = config["applications"]
    options = {name: part.ray_actor_options for name, part in built(application).items()}

    assert {
        name: options[name]["num_gpus"] for name in options.keys() - {"Admission", "Gateway"}
    } == gpus
    assert [d["name"] for d in application["deployments"]] == ["Admission", "Gateway", *gpus]
    assert "node:__internal_head__" in options["Gateway"]["resources"]
    for deployment in application["deployments"]:
        assert POLICY.items() <= deployment.get("autoscaling_config", POLICY).items()


def test_a_tile_shows_the_present_or_nothing():
    panels = json.loads((DEPLOY / "grafana" / "paceline-overview.json").read_text())["panels"]
    queries = [query for tile in panels if tile["type"] == "stat" for query in tile["targets"]]
    assert queries and all(query["instant"] and not query["range"] for query in queries)


def test_alerts_fire_when_they_should_and_not_before():
    folder = DEPLOY / "prometheus"
    run(program("promtool"), "check", "config", folder / "prometheus.yaml")
    run(program("promtool"), "test", "rules", folder / "alerts_test.yaml")


@pytest.mark.parametrize("alert", [rule["alert"] for rule in ALERTS])
def test_alert_has_a_test_case_and_advice(alert):
    assert f"alertname: {alert}\n" in (DEPLOY / "prometheus" / "alerts_test.yaml").read_text()
    assert f"### {alert}\n" in (ROOT / "docs" / "operations.md").read_text()


def test_image_gets_all_that_the_wheel_is_built_from():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    lines = re.findall(r"^COPY (.+) \S+$", DOCKERFILE, re.MULTILINE)
    copied = {source for line in lines for source in line.split()}
    assert copied >= {*packages, "pyproject.toml", project["project"]["readme"]}
    assert copied == set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert all((ROOT / source).exists() for source in copied)


def test_image_and_chart_agree_with_the_pins_and_each_other():
    pins = dict(re.findall(r"(\S+)==(\S+)", (ROOT / "requirements.txt").read_text()))
    assert f"FROM vllm/vllm-openai:v{pins['vllm']}\n" in DOCKERFILE
    assert f"rayVersion: {pins['ray']}\n" in (CHART / "templates" / "rayservice.yaml").read_text()
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    assert f'"{DEFAULT_MODEL}"' in (CHART / "templates" / "_groups.tpl").read_text()
    assert values["model"] == DEFAULT_MODEL
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert chart["version"] == chart["appVersion"] == project["version"]
    assert f"USER {values['podSecurityContext']['runAsUser']}\n" in DOCKERFILE
