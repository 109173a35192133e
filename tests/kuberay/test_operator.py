"""The life of one release under KubeRay's operator. Each test goes on from the one before it."""

import os
import time

import pytest
from huggingface_hub.constants import HF_HOME

from tests.deploy.chart import program, run
from tests.deploy.clients import Clients
from tests.kuberay.release import CORE, KEYS, Installed, key

pytestmark = [pytest.mark.engine, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def release(kubelet):
    return Installed(kubelet)


@pytest.fixture
def clients(release):
    """They go through the Service, and check every token."""
    with Clients(release.url, KEYS["search"]) as clients:
        clients.repeat(prompt_tokens=200, output_tokens=20)
        yield clients


def names(pods):
    return {pod["metadata"]["name"] for pod in pods}


def occupy_every_replica(release, clients):
    while not all(replica["running"] > 1 for replica in release.replicas()):
        assert len(clients.held) < 32, "A replica is given no streams."
        clients.hold()


def test_an_install_outlasts_a_missing_model_and_passes_helm_test(release, kubelet):
    def failed_starts():
        logs = (kubelet.log(pod) for pod in release.pods("gateway"))
        return sum(log.count("cannot be loaded.") for log in logs)

    release.wait_for(lambda: failed_starts() > 3, "more failed starts than Serve would allow")
    assert release.pods("worker") and not release.pods("worker", ready=True)
    assert not release.is_ready()

    (kubelet.claim("models") / "huggingface").symlink_to(HF_HOME)
    release.wait_for(release.is_ready, "the RayService")
    release.wait_for(release.answers, "the Service")
    run(program("helm"), "test", "llm", *release.flags)
    assert "answers" in kubelet.log({"metadata": {"name": "llm-paceline-test"}}, "ask")
    (worker,) = release.pods("worker", ready=True)
    assert "KV cache size" in kubelet.log(worker)


def test_keys_come_and_go_and_nothing_restarts(release, clients):
    def running():
        return names(release.pods()), release.get("/cluster").json()["gateways"]

    def await_status(name, status):
        release.wait_for(lambda: release.get("/v1/models", name).status_code == status, name)

    before = running()
    clients.hold()
    assert [release.get("/v1/models", name).status_code for name in KEYS] == [200, 200, 401]
    release.patch(f"{CORE}/secrets/keys", {"data": {"jobs": None}})
    await_status("jobs", 401)
    release.upgrade(api_keys=[key("search"), key("late")])
    await_status("late", 200)
    release.upgrade(api_keys=[key("search")])
    await_status("late", 401)
    clients.await_progress()
    assert running() == before


def test_a_service_that_loses_its_selector_keeps_its_gateways(release):
    """As happens to the Service of 0.1.0 in an upgrade, until the new cluster is whole."""
    spec = {"selector": {"app.kubernetes.io/component": "gateway"}, "ports": [{"port": 8000}]}
    service = {"metadata": {"name": "former"}, "spec": spec}
    release.kubernetes.api.post(f"{CORE}/services", json=service).raise_for_status()
    url = release.url_of("former")
    release.wait_for(lambda: release.answers(url), "the Service")
    release.patch(f"{CORE}/services/former", {"spec": {"selector": None}})
    time.sleep(10)  # For the controllers and kube-proxy to do whatever they will.
    assert release.answers(url)


def test_load_adds_a_pod_and_quiet_takes_it_away(release, clients):
    def scale(**delays):
        release.upgrade(groups={"one-gpu": {"autoscaling": {"max_replicas": 2, **delays}}})

    (cluster,), (first,) = release.clusters(), release.replicas()
    scale(upscale_delay_s=1)
    with Clients(release.url, KEYS["search"]) as heavy:
        for _ in range(2):
            heavy.repeat(prompt_tokens=20_000, output_tokens=2)
        release.wait_for(lambda: len(release.pods("worker", ready=True)) == 2, "a pod", heavy)
        release.wait_for(lambda: len(release.replicas()) == 2, "a replica", heavy)
    assert first["id"] in [replica["id"] for replica in release.replicas()]

    occupy_every_replica(release, clients)
    scale(downscale_delay_s=3)
    release.wait_for(lambda: len(release.pods("worker")) == 1, "a pod to go", clients)
    clients.await_progress()
    assert release.clusters() == [cluster]


def test_a_drain_takes_one_replica_at_a_time_and_not_the_head(release, clients):
    release.upgrade(groups={"one-gpu": {"replicas": 2}})
    release.wait_for(lambda: len(release.pods("worker", ready=True)) == 2, "two pods", clients)
    release.wait_for(lambda: len(release.replicas()) == 2, "two replicas", clients)
    occupy_every_replica(release, clients)
    first, second = release.pods("worker")
    assert release.evict(*release.pods("head")) == 429
    release.wait_for(lambda: release.evict(first) == 201, "the budget", clients)

    def replaced():
        allowed = release.evict(second, dry_run=True) == 201
        assert not allowed or len(release.pods("worker", ready=True)) == 2
        return allowed and not names([first]) & names(release.pods())

    release.wait_for(replaced, "another replica", clients)
    clients.await_progress()


def test_the_service_lists_only_gateways_so_that_it_can_move_in_one_write(release):
    def listed():
        path = "/apis/discovery.k8s.io/v1/namespaces/models/endpointslices"
        ours = f"{path}?labelSelector=kubernetes.io/service-name=llm-paceline"
        slices = release.kubernetes.get(ours)["items"]
        return [{each["targetRef"]["name"] for each in part["endpoints"]} for part in slices]

    release.wait_for(lambda: release.pods("worker", ready=True), "a worker")
    release.wait_for(lambda: listed() == [names(release.pods("gateway"))], "a single slice")


@pytest.mark.parametrize("move", range(int(os.environ.get("PACELINE_MOVES", "1"))))
def test_clients_move_to_a_second_cluster_once_it_is_whole(release, clients, move):
    def served_by():
        cluster = release.get("/cluster").json()
        assert [replica["state"] for replica in cluster["replicas"]] == ["ready"] * 2
        return cluster["gateways"]

    release.wait_for(lambda: len(release.replicas()) == 2, "two replicas", clients)
    old_pods, old_gateways = names(release.pods()), served_by()
    with Clients(release.url, KEYS["search"], keep_alive=True) as attached:
        attached.repeat(prompt_tokens=200, output_tokens=20)
        with Clients(release.url, KEYS["search"]) as lasting:
            lasting.hold()
            toleration = {"key": f"spot-{move}", "operator": "Exists"}
            release.upgrade(worker={"tolerations": [toleration]})
            release.wait_for(lambda: served_by() != old_gateways, "the move", clients)
            lasting.repeat(prompt_tokens=200, output_tokens=20)
            lasting.await_progress()

        def old_cluster_is_gone():
            assert served_by() != old_gateways
            return not old_pods & names(release.pods())

        release.wait_for(old_cluster_is_gone, "the old pods to go", clients)
        attached.await_progress()
    assert len(release.clusters()) == 1


def test_another_group_joins_the_running_cluster_whatever_its_name(release, clients):
    before = names(release.pods()), release.clusters()
    release.upgrade(groups={"a": {"replicas": 1}, "one-gpu": {"replicas": 2}})
    release.wait_for(lambda: len(release.replicas()) == 3, "its replica", clients)
    assert before[0] < names(release.pods())
    assert release.clusters() == before[1]


def test_uninstall_leaves_no_pod(release):
    run(program("helm"), "uninstall", "llm", *release.flags)
    release.wait_for(lambda: not release.pods(), "the pods to go")
    assert release.clusters() == []
