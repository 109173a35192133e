"""What the chart renders. The API server checks the objects' form, and these their meaning."""

import json

import pytest
from ray.serve.schema import ServeDeploySchema

from actors.autoscaling import POLICY
from actors.ray_compat import REPLICA_ENVIRONMENT
from cluster import build_app
from cluster.config import Autoscaling, validate
from tests.deploy.chart import CHART, ProgramError, program, render, run, values_file
from tests.flag_cases import GPU_COUNTS


@pytest.fixture(scope="module")
def release():
    return render(**values_file("everything"))


def built(release):
    """Serve's deployments by name, before the overrides under `deployments`."""
    gateway = build_app(release.application["args"])._bound_deployment
    *_, admission, workers = gateway.init_args
    parts = [gateway, *(part._bound_deployment for part in (admission, *workers))]
    return {part.name: part for part in parts}


def overrides(release):
    return {deployment["name"]: deployment for deployment in release.application["deployments"]}


def test_chart_lints():
    run(program("helm"), "lint", "--strict", CHART, "--set", "image.repository=paceline")


def test_serve_takes_the_config(release):
    ServeDeploySchema.model_validate(release.serve_config)
    assert overrides(release).keys() == built(release).keys()
    assert validate(release.application["args"]).limits.queued_tokens == 50_000_000
    options = overrides(release)["Gateway"]["ray_actor_options"]
    assert options["runtime_env"]["env_vars"] == REPLICA_ENVIRONMENT


def test_groups_scale_as_they_would_without_the_chart(release):
    ranged = Autoscaling(min_replicas=2, max_replicas=8, upscale_delay_s=0).model_dump()
    fixed = Autoscaling(min_replicas=3, max_replicas=3).model_dump()
    assert overrides(release)["Worker-h100"]["autoscaling_config"] == ranged | POLICY
    assert overrides(release)["Worker-l40s"]["autoscaling_config"] == fixed | POLICY


@pytest.mark.parametrize(("name", "gpus"), [("h100", 2), ("l40s", 4)])
def test_a_pod_offers_just_what_one_replica_takes(release, name, gpus):
    options = built(release)[f"Worker-{name}"].ray_actor_options
    limits = release.container(f"worker-{name}")["resources"]["limits"]
    assert options["num_gpus"] == limits["nvidia.com/gpu"] == gpus
    (group,) = (g for g in release.cluster["workerGroupSpecs"] if g["groupName"].endswith(name))
    assert {key: float(units) for key, units in group["resources"].items()} == options["resources"]


def test_a_pod_gets_the_gpus_of_every_spelling_of_the_parallel_sizes():
    cases = {f"case-{number}": case for number, case in enumerate(GPU_COUNTS)}
    release = render(groups={name: {"vllm_args": flags} for name, (flags, _) in cases.items()})
    for name, (flags, gpus) in cases.items():
        limits = release.container(f"worker-{name}")["resources"]["limits"]
        assert limits["nvidia.com/gpu"] == gpus, flags


def test_cpu_pods_ask_for_no_gpu():
    release = render(**values_file("bare"))
    assert "nvidia.com/gpu" not in release.container("worker-default")["resources"]["limits"]


@pytest.mark.parametrize(
    ("deployment", "group"),
    [("Gateway", "gateway"), ("Gateway", "head"), ("Worker-h100", "worker-h100")],
)
def test_each_layer_waits_longer_than_the_one_inside_it(release, deployment, group):
    serve_s = built(release)[deployment]._deployment_config.graceful_shutdown_timeout_s
    ray_s = int(release.variables(group)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
    assert serve_s < ray_s < release.pods[group]["spec"]["terminationGracePeriodSeconds"]


def test_a_stopping_gateway_listens_until_its_probe_has_failed(release):
    probe = release.container("gateway")["readinessProbe"]
    notice_s = release.application["args"]["timeouts"]["notice_s"]
    assert probe["periodSeconds"] * (probe["failureThreshold"] + 1) < notice_s


def test_targets_and_counts_change_neither_args_nor_pods():
    before = render()
    scaled = {"default": {"autoscaling": {"max_replicas": 9}}}
    for after in (render(gap_ms=30, ttft_ms=900, replicas=5, gateways=4), render(groups=scaled)):
        assert after.application["args"] == before.application["args"]
        assert after.pods == before.pods
        assert overrides(after) != overrides(before)


def test_a_new_model_gets_new_pods():
    assert render(model="a/b").pods != render(model="a/c").pods


def test_keys_reach_only_the_gateways_and_only_by_reference(release):
    keys = validate(release.application["args"]).api_keys
    sources = [release.variables("gateway")[key.env]["secretKeyRef"]["key"] for key in keys]
    assert sources == [key.tenant for key in keys] == ["search", "batch"]
    assert not any(key.env in release.variables("worker-h100") for key in keys)
    assert not release.all("Secret")


def test_selectors_find_the_pods_that_they_are_for(release):
    def chosen(selector):
        labels = {name: pod["metadata"]["labels"] for name, pod in release.pods.items()}
        # KubeRay adds this label.
        return [n for n in labels if selector.items() <= (labels[n] | {"ray.io/group": n}).items()]

    assert chosen(release.spec("Service")["selector"]) == ["gateway"]
    assert chosen(release.spec("NetworkPolicy")["podSelector"]["matchLabels"]) == [*release.pods]
    budgets = [budget["spec"] for budget in release.all("PodDisruptionBudget")]
    assert [(chosen(b["selector"]["matchLabels"]), b["minAvailable"]) for b in budgets] == [
        (["gateway"], 2),
        (["worker-h100"], 1),
        (["worker-l40s"], 2),
    ]
    (service,) = release.all("Service")
    monitored = release.spec("ServiceMonitor")["selector"]["matchLabels"]
    assert monitored.items() <= service["metadata"]["labels"].items()


def test_dashboards_are_those_of_deploy(release):
    (dashboards,) = release.all("ConfigMap")
    files = (CHART.parent.parent / "deploy" / "grafana").iterdir()
    assert {name: json.loads(text) for name, text in dashboards["data"].items()} == {
        file.name: json.loads(file.read_text()) for file in files
    }


def test_text_stays_text():
    text = "a: 'b' \"c\" #d\n---\n{{ .Release.Name }} \\n <é> $(HOME)"
    keys = [{"secret": {"name": "keys", "key": "0123"}, "tenant": text}]
    release = render(model=text, vllm_args=["--chat-template", text, "no"], api_keys=keys)
    config = validate(release.application["args"])
    assert config.model == config.api_keys[0].tenant == text
    assert config.vllm_args == ["--chat-template", text, "no"]
    assert release.variables("gateway")["PACELINE_API_KEY_0"]["secretKeyRef"]["key"] == "0123"


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"replica": 2}, "replica"),
        ({"gap_ms": 0}, "gap_ms"),
        ({"port": 80}, "port"),
        ({"limits": {"queued": 5}}, "queued"),
        ({"ingress": {"enable": True}}, "enable"),
        ({"ingress": {"enabled": True}}, "ingress.host"),
        ({"groups": {"H100": {}}}, "H100"),
        ({"groups": {"a": {"nodeselector": {}}}}, "nodeselector"),
        ({"groups": {"a": {"replicas": 1, "autoscaling": {"max_replicas": 2}}}}, "either"),
        ({"groups": {"a": {"autoscaling": {"min_replicas": 3, "max_replicas": 2}}}}, "above"),
        ({"device": "cpu", "vllm_args": ["-tp", 2]}, "needs device: gpu"),
        ({"api_keys": [{"key": "hunter2"}]}, "secret"),
        ({"vllm_args": ["-tp", "two"]}, "whole number"),
        ({"vllm_args": ["--api_k=hunter2"]}, "api_keys"),
        ({"vllm_args": ["--hf_token=hunter2"]}, "hfTokenSecret"),
        ({"groups": {"a": {"vllm_args": ["--api-key", "hunter2"]}}}, "api_keys"),
    ],
)
def test_bad_values_are_refused_by_name(values, complaint):
    with pytest.raises(ProgramError, match=complaint):
        render(**values)
