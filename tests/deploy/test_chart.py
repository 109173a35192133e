"""What the chart renders. The API server checks the objects' form, and these their meaning."""

import json

import pytest
from ray.autoscaler._private.kuberay.autoscaling_config import _get_ray_resources_from_group_spec
from ray.serve.schema import ServeDeploySchema

from actors.api.listener import CONNECTION_AGE_S, KEEP_ALIVE_S
from actors.autoscaling import POLICY
from actors.common.ray_compat import REPLICA_ENVIRONMENT
from actors.gateway.key_files import KeyFiles
from cluster.application import GATEWAY_ENVIRONMENT
from cluster.config import Autoscaling, validate
from tests.deploy.chart import CHART, ProgramError, built, program, render, run, values_file
from tests.flag_cases import GPU_COUNTS, SPREADS


@pytest.fixture(scope="module")
def release():
    return render(**values_file("everything"))


def overrides(release):
    return {deployment["name"]: deployment for deployment in release.application["deployments"]}


def test_chart_lints():
    run(program("helm"), "lint", "--strict", CHART, "--set", "image.repository=paceline")


def test_serve_takes_the_config(release):
    ServeDeploySchema.model_validate(release.serve_config)
    assert overrides(release).keys() == built(release.application).keys()
    assert validate(release.application["args"]).limits.queued_tokens == 50_000_000
    options = overrides(release)["Gateway"]["ray_actor_options"]
    assert options["runtime_env"]["env_vars"] == REPLICA_ENVIRONMENT | GATEWAY_ENVIRONMENT


def test_groups_scale_as_they_would_without_the_chart(release):
    ranged = Autoscaling(min_replicas=2, max_replicas=8, upscale_delay_s=0).model_dump()
    fixed = Autoscaling(min_replicas=3, max_replicas=3).model_dump()
    assert overrides(release)["Worker-h100"]["autoscaling_config"] == ranged | POLICY
    assert overrides(release)["Worker-l40s"]["autoscaling_config"] == fixed | POLICY


@pytest.mark.parametrize(
    ("values", "deployment", "pods", "resource", "gpus"),
    [
        ("everything", "Worker-h100", "worker-h100", "nvidia.com/gpu", 2),
        ("everything", "Worker-l40s", "worker-l40s", "nvidia.com/gpu", 4),
        ("models", "Worker-Qwen_Qwen3-8B.big-gpu", "big-gpu", "nvidia.com/gpu", 2),
        ("speech", "Speaker", "speaker", "nvidia.com/mig-3g.40gb", 1),
        ("models", "Worker-embed", "worker-embed-default", "nvidia.com/mig-1g.10gb", 1),
    ],
)
def test_rays_autoscaler_sees_a_pod_offer_just_what_one_replica_takes(
    values, deployment, pods, resource, gpus
):
    release = render(**values_file(values))
    options = built(release.application)[deployment].ray_actor_options
    (group,) = (g for g in release.cluster["workerGroupSpecs"] if g["groupName"].endswith(pods))
    assert release.container(group["groupName"])["resources"]["limits"][resource] == gpus
    offered = _get_ray_resources_from_group_spec(group, is_head=False)
    del offered["memory"]
    assert offered == {"CPU": options["num_cpus"], "GPU": gpus, **options["resources"]}
    assert options["num_gpus"] == gpus
    # KubeRay would take such a resource for the number of GPUs.
    assert not any(name.endswith("gpu") for name in options["resources"])


def test_a_model_s_speakers_have_pods_and_a_deployment_that_scales():
    release = render(models={"omni": {"model": "a", "speech": True}, "chat": {"model": "b"}})
    deployments = built(release.application)
    assert overrides(release).keys() == deployments.keys()
    assert overrides(release)["Speaker-omni"]["autoscaling_config"]["max_replicas"] == 1
    speaks = [deployments[f"Worker-{name}"].init_args[1].speech for name in ("omni", "chat")]
    assert speaks == [True, False]
    scale = overrides(render(**values_file("speech")))["Speaker"]["autoscaling_config"]
    assert scale == Autoscaling(max_replicas=4).model_dump() | POLICY


def test_each_model_gets_its_own_groups_counts_and_pods():
    release = render(**values_file("models"))
    assert overrides(release).keys() == built(release.application).keys()
    counts = {
        name: [scale["min_replicas"], scale["max_replicas"]]
        for name, deployment in overrides(release).items()
        if (scale := deployment.get("autoscaling_config"))
    }
    chat = "Worker-Qwen_Qwen3-8B"
    assert counts == {f"{chat}.big-gpu": [2, 2], f"{chat}.l40s": [1, 4], "Worker-embed": [0, 2]}
    pools = [pod["spec"]["nodeSelector"].get("pool") for pod in release.pods.values()]
    assert pools == [None, None, "chat", "spot", None]

    gateway = built(release.application)["Gateway"]
    chat, embed = gateway.user_config["models"].values()
    assert [(m["gap_ms"], m["may_sleep"]) for m in (chat, embed)] == [(40, []), (None, ["default"])]
    assert list(chat["adapters"]) == ["support"]
    parts = release.application["deployments"]
    surging = [part["name"] for part in parts if part.get("max_surge_percent")]
    assert sorted(surging) == ["Worker-Qwen_Qwen3-8B.l40s", "Worker-embed"]


@pytest.mark.parametrize(
    ("given", "requests", "limits"),
    [
        ({}, {"cpu": 16, "memory": "192Gi"}, {"memory": "192Gi"}),
        ({"limits": {"memory": "32Gi"}}, {"cpu": 16, "memory": "24Gi"}, {"memory": "32Gi"}),
        ({"requests": {"cpu": 6}}, {"cpu": 6, "memory": "192Gi"}, {"memory": "192Gi"}),
    ],
)
def test_a_workers_cores_and_memory_follow_its_gpus_unless_they_are_given(given, requests, limits):
    release = render(vllm_args=["-tp", 4], worker={"resources": given})
    resources = release.container("worker-default")["resources"]
    assert resources == {"requests": requests, "limits": limits | {"nvidia.com/gpu": 4}}


@pytest.mark.parametrize(
    ("size", "memory", "size_bytes"),
    [
        ("off", "24Gi", 0),
        (False, "24Gi", 0),
        ("200Gi", "224Gi", 200 << 30),
        ("0.1TB", "118Gi", 1e11),
    ],
)
def test_a_pod_has_memory_and_shared_memory_for_its_host_cache(size, memory, size_bytes):
    release = render(host_cache=size)
    container = release.container("worker-default")
    assert container["resources"]["limits"]["memory"] == memory
    assert "/dev/shm" in [mount["mountPath"] for mount in container["volumeMounts"]]
    assert built(release.application)["Worker"].init_args[1].host_cache_bytes == size_bytes


@pytest.mark.parametrize(
    ("values", "folder"),
    [
        ({"modelCache": {"nfs": {"server": "a", "path": "/"}}}, "/models/compiled/vllm"),
        ({"modelCache": {"nfs": {"server": "a", "path": "/", "readOnly": True}}}, None),
        ({"compileCache": {"persistentVolumeClaim": {"claimName": "a"}}}, "/compiled/vllm"),
        ({"env": [{"name": "VLLM_CACHE_ROOT", "value": "/models/own"}]}, "/models/own"),
    ],
)
def test_compiled_kernels_go_to_a_volume_that_can_take_them(values, folder):
    container = render(**values).container("worker-default")
    roots = [v["value"] for v in container["env"] if v["name"] == "VLLM_CACHE_ROOT"]
    assert roots == [folder] * bool(folder)
    mounts = tuple(mount["mountPath"] for mount in container["volumeMounts"])
    assert all(root.startswith(mounts) for root in roots)


def test_a_pod_gets_the_gpus_of_every_spelling_of_the_parallel_sizes():
    cases = {f"case-{number}": case for number, case in enumerate(GPU_COUNTS)}
    release = render(groups={name: {"vllm_args": flags} for name, (flags, _) in cases.items()})
    for name, (flags, gpus) in cases.items():
        limits = release.container(f"worker-{name}")["resources"]["limits"]
        assert limits["nvidia.com/gpu"] == gpus, flags


def test_the_chart_and_the_application_agree_on_the_workers_of_a_replica():
    cases = {f"case-{number}": case for number, case in enumerate(SPREADS)}
    groups = {name: {"vllm_args": flags, "replicas": 3} for name, (flags, *_) in cases.items()}
    release = render(groups=groups)
    deployments = built(release.application)
    scales = {d["name"]: d.get("autoscaling_config") for d in release.application["deployments"]}
    for name, (flags, workers, gpus, gang) in cases.items():
        deployment = deployments[f"Worker-{name}"]
        config = deployment._deployment_config
        assert scales[f"Worker-{name}"]["min_replicas"] == 3 * config.num_replicas == 3 * workers
        assert getattr(config.gang_scheduling_config, "gang_size", 1) == gang, flags
        limits = release.container(f"worker-{name}")["resources"]["limits"]
        assert limits["nvidia.com/gpu"] == deployment.ray_actor_options["num_gpus"] == gpus, flags


def test_the_pods_of_one_replica_share_its_host_cache_out():
    limits = render(**values_file("wide")).container("worker-default")["resources"]["limits"]
    assert limits["memory"] == f"{8 * 24 + 200}Gi"


def test_cpu_pods_ask_for_no_gpu():
    release = render(**values_file("bare"))
    assert "nvidia.com/gpu" not in release.container("worker-default")["resources"]["limits"]


@pytest.mark.parametrize(
    ("deployment", "group"),
    [("Gateway", "gateway"), ("Worker-h100", "worker-h100")],
)
def test_each_layer_waits_longer_than_the_one_inside_it(release, deployment, group):
    serve_s = built(release.application)[deployment]._deployment_config.graceful_shutdown_timeout_s
    ray_s = int(release.variables(group)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
    assert serve_s < ray_s < release.pods[group]["spec"]["terminationGracePeriodSeconds"]


def test_an_old_cluster_outlasts_the_last_request_that_can_reach_it(release):
    drain_s = validate(release.application["args"]).timeouts.gateway_drain_s
    delay_s = release.spec("RayService")["rayClusterDeletionDelaySeconds"]
    assert delay_s >= CONNECTION_AGE_S + KEEP_ALIVE_S + drain_s
    assert release.pods["head"]["spec"]["terminationGracePeriodSeconds"] < 60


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


def test_a_new_toleration_gets_new_pods_and_a_new_model_does_not():
    def labelled(**values):
        """KubeRay compares pods without their tolerations."""
        return [pod["metadata"] for pod in render(**values).pods.values()]

    assert labelled(model="a/b") == labelled(model="a/c")
    for role in ("head", "gateway", "worker"):
        assert labelled() != labelled(**{role: {"tolerations": [{"operator": "Exists"}]}})


def test_keys_reach_only_the_gateways_and_only_as_files(release, tmp_path):
    mounts = {m["name"]: m["mountPath"] for m in release.container("gateway")["volumeMounts"]}
    volumes = release.pods["gateway"]["spec"]["volumes"]
    (secret,) = (mounts[v["name"]] for v in volumes if "secret" in v)
    (listed,) = (mounts[v["name"]] for v in volumes if "configMap" in v)
    assert validate(release.application["args"]).api_keys_file == f"{listed}/keys.json"

    (file := tmp_path / "keys.json").write_text(release.files("key-list")["keys.json"])
    causes = [fault.cause for fault in KeyFiles([], str(file)).keyring.faults()]
    assert causes == ["the file is missing, empty or not UTF-8 text"] * 2
    keys = [(key["file"], key["tenant"], key.get("best_priority")) for key in release.keys]
    assert keys == [(f"{secret}/search", "search", None), (f"{secret}/batch", "batch", 10)]
    assert "secretName" not in json.dumps([release.pods["worker-h100"], release.pods["head"]])
    assert not release.all("Secret")


def test_another_key_changes_only_the_list_of_keys():
    keys = [{"secret": {"name": "keys", "key": name}, "tenant": name} for name in "ab"]
    one, two = render(api_keys=keys[:1]), render(api_keys=keys)
    assert one.spec("RayService") == two.spec("RayService")
    assert one.keys == two.keys[:1] != two.keys
    assert render(keySecrets=["keys"]).cluster == one.cluster


def test_the_service_monitor_has_a_key_that_sees_every_tenant():
    def credentials(release):
        return release.spec("ServiceMonitor")["endpoints"][0]["authorization"]["credentials"]

    keys = [{"secret": {"name": "keys", "key": name}} for name in "ab"]
    plain = render(api_keys=keys, monitoring={"monitors": True})
    token = plain.cluster["authOptions"]["secretName"]
    assert credentials(plain) == {"name": token, "key": "auth_token"}
    assert validate(plain.application["args"]).metrics_key_env == "RAY_AUTH_TOKEN"
    keys[1]["admin"] = True
    assert credentials(render(api_keys=keys, monitoring={"monitors": True})) == keys[1]["secret"]


def test_kuberay_is_left_to_point_the_service_at_the_gateways_of_one_cluster(release):
    (service,), named = release.all("Service"), release.spec("RayService")["serveService"]
    assert named["metadata"]["name"] == service["metadata"]["name"] == "llm-paceline"
    assert named["spec"] == service["spec"]
    assert "selector" not in service["spec"]
    (port,) = service["spec"]["ports"]
    names = {pod: [p["name"] for p in release.container(pod)["ports"]] for pod in release.pods}
    assert [pod for pod in names if port["targetPort"] in names[pod]] == ["gateway"]
    # KubeRay would replace the Service's port with this one.
    assert "serve" not in names["head"]


def test_selectors_find_the_pods_that_they_are_for(release):
    def group(name):
        """KubeRay adds this label."""
        return {"ray.io/group": name.replace("head", "headgroup")}

    def chosen(selector):
        labels = {name: pod["metadata"]["labels"] for name, pod in release.pods.items()}
        return [n for n in labels if selector.items() <= (labels[n] | group(n)).items()]

    assert chosen(release.spec("NetworkPolicy")["podSelector"]["matchLabels"]) == [*release.pods]
    budgets = [budget["spec"] for budget in release.all("PodDisruptionBudget")]
    assert [(chosen(b["selector"]["matchLabels"]), b["minAvailable"]) for b in budgets] == [
        (["gateway"], 2),
        (["head"], 0),
        (["worker-h100"], 1),
        (["worker-l40s"], 2),
    ]
    (service,) = release.all("Service")
    monitored = release.spec("ServiceMonitor")["selector"]["matchLabels"]
    assert monitored.items() <= service["metadata"]["labels"].items()


def test_dashboards_are_those_of_deploy(release):
    files = (CHART.parent.parent / "deploy" / "grafana").iterdir()
    assert {name: json.loads(text) for name, text in release.files("dashboards").items()} == {
        file.name: json.loads(file.read_text()) for file in files
    }


def test_text_stays_text():
    text = "a: 'b' \"c\" #d\n---\n{{ .Release.Name }} \\n <é> $(HOME)"
    keys = [{"secret": {"name": "keys", "key": "0123"}, "tenant": text}]
    release = render(model=text, vllm_args=["--chat-template", text, "no"], api_keys=keys)
    config = validate(release.application["args"])
    assert config.model == release.keys[0]["tenant"] == text
    assert config.vllm_args == ["--chat-template", text, "no"]
    assert release.keys[0]["file"].endswith("/keys/0123")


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
        ({"vllm_args": ["-tp", 4, "--nnodes", 3]}, "does not divide evenly"),
        ({"vllm_args": ["-dp", 8, "-dpl", 3]}, "must divide"),
        ({"api_keys": [{"key": "hunter2"}]}, "secret"),
        ({"api_keys": [{"secret": {"name": "a", "key": "b"}, "classes": ["gold"]}]}, "gold"),
        ({"api_keys": None}, "api_keys is empty"),
        ({"vllm_args": ["--served_model_name", "a", 1.1]}, "--served-model-name in quotes"),
        ({"adapters": {"a": "b/c"}}, "enable-lora"),
        ({"model": "a/b", "models": {"c": {"model": "a/b"}}}, "inside a model"),
        ({"models": {"a b": {"model": "a/b"}}}, "a b"),
        ({"models": {"a": {"model": "a/b", "groups": {"H100": {}}}}}, "H100"),
        ({"models": {"a": {"replicas": 2}}}, "model"),
        ({"vllm_args": ["-tp", "two"]}, "whole number"),
        ({"vllm_args": ["--api_k=hunter2"]}, "api_keys"),
        ({"vllm_args": ["--hf_token=hunter2"]}, "hfTokenSecret"),
        ({"groups": {"a": {"vllm_args": ["--api-key", "hunter2"]}}}, "api_keys"),
    ],
)
def test_bad_values_are_refused_by_name(values, complaint):
    with pytest.raises(ProgramError, match=complaint):
        render(**values)
