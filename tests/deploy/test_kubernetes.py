"""The chart against a real API server with the real CRDs. No operator or kubelet acts on it."""

import pytest

from benchmarks.harness.servers import ROOT
from tests.deploy import api_server
from tests.deploy.chart import ProgramError, helm, program, render, run, values_file
from tests.manual.pages import Page

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    # Each of these needs a part of Kubernetes that is not running.
    flags = "--endpoint-reconciler-type=none", "--disable-admission-plugins=ServiceAccount"
    with api_server.started(tmp_path_factory.mktemp("kubernetes"), *flags) as kubernetes:
        yield kubernetes


@pytest.mark.parametrize("name", ["defaults", "bare", "everything", "models"])
def test_chart_installs_upgrades_and_uninstalls(kubernetes, name):
    values = {} if name == "defaults" else values_file(name)
    flags = kubernetes.namespace(name)
    services = f"/apis/ray.io/v1/namespaces/{name}/rayservices"

    def state():
        (service,) = kubernetes.get(services)["items"]
        token = kubernetes.api.get(f"/api/v1/namespaces/{name}/secrets/llm-paceline-ray-token")
        return service["spec"], token.json().get("data")

    notes = helm("install", values, *flags)
    assert ("WARNING" in notes) == ("api_keys" not in values)
    before, token = state()
    assert bool(token) == ("rayTokenSecret" not in values)

    helm("upgrade", values, *flags, "--set", "ttft_ms=750")
    after, token_after = state()
    assert '"ttft_ms":750' in after["serveConfigV2"]
    assert (after["rayClusterConfig"], token_after) == (before["rayClusterConfig"], token)

    run(program("helm"), "uninstall", "llm", *flags)
    (left_to_the_operator,) = kubernetes.get(services)["items"]
    assert left_to_the_operator["metadata"]["deletionTimestamp"]


def test_an_upgrade_keeps_the_order_of_groups_the_mounted_secrets_and_the_lock(kubernetes):
    flags = kubernetes.namespace("order")
    keys = [{"secret": {"name": name, "key": "k"}} for name in ("search", "jobs")]

    def groups():
        service = kubernetes.get("/apis/ray.io/v1/namespaces/order/rayservices/llm-paceline")
        return service["spec"]["rayClusterConfig"]["workerGroupSpecs"]

    helm("install", {"groups": {"l40s": {}}, "api_keys": keys}, *flags)
    before = groups()
    helm("upgrade", {"groups": {"a100": {}, "l40s": {}}, "api_keys": keys[:1]}, *flags)
    *kept, added = groups()
    assert (kept, added["groupName"]) == (before, "worker-a100")

    assert "last key is revoked" in helm("upgrade", {"api_keys": []}, *flags)
    service = kubernetes.get("/apis/ray.io/v1/namespaces/order/rayservices/llm-paceline")
    assert "api_keys_file" in service["spec"]["serveConfigV2"]


def test_the_manual_s_page_installs_and_upgrades(kubernetes, tmp_path):
    (tmp_path / "helm").symlink_to(ROOT / "helm")
    page, kubeconfig = Page("kubernetes"), str(kubernetes.kubeconfig)
    page.follow(tmp_path, varies=r"LAST DEPLOYED.*", needs=["helm"], KUBECONFIG=kubeconfig)


def test_pods_are_valid_and_meet_the_restricted_standard(kubernetes):
    kubernetes.namespace("pods")
    release = render(**values_file("everything"))
    for pod in [*release.pods.values(), *release.all("Pod")]:
        response = kubernetes.api.post(
            "/api/v1/namespaces/pods/pods?dryRun=All&fieldValidation=Strict",
            json=pod | {"metadata": pod["metadata"] | {"name": "pod"}},
        )
        assert response.is_success, response.text


def test_a_typo_inside_a_kubernetes_object_is_refused(kubernetes):
    values = {"worker": {"tolerations": [{"key": "spot", "operater": "Exists"}]}}
    with pytest.raises(ProgramError, match="operater"):
        helm("install", values, *kubernetes.namespace("typo"))
