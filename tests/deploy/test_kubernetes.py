"""The chart against a real API server with the real CRDs. No operator or kubelet acts on it."""

import contextlib
import gzip
import json
import os
import secrets
import ssl
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from benchmarks.harness.servers import free_port, wait_for
from tests.deploy.chart import ProgramError, helm, program, render, run, values_file
from tests.rays import lacking, running

pytestmark = pytest.mark.engine

CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


@dataclass
class Kubernetes:
    api: httpx.Client
    kubeconfig: Path

    def get(self, path):
        return self.api.get(path).raise_for_status().json()

    def namespace(self, name):
        """Helm's flags for a new namespace, which admits only the least privileged pods."""
        metadata = {"name": name, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        self.api.post("/api/v1/namespaces", json={"metadata": metadata}).raise_for_status()
        return ["--kubeconfig", self.kubeconfig, "--namespace", name]


def etcd(folder, url):
    return [
        *(program("etcd"), f"--data-dir={folder}/etcd"),
        *(f"--listen-client-urls={url}", f"--advertise-client-urls={url}"),
        f"--listen-peer-urls=http://127.0.0.1:{free_port()}",
    ]


def api_server(folder, port, etcd_url, token):
    (folder / "tokens.csv").write_text(f"{token},tests,tests,system:masters\n")
    key = folder / "signing.key"
    key.write_bytes(
        ec.generate_private_key(ec.SECP256R1()).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
    )
    return [
        *(program("kube-apiserver"), f"--etcd-servers={etcd_url}", f"--cert-dir={folder}"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={port}"),
        *(f"--token-auth-file={folder}/tokens.csv", "--authorization-mode=RBAC"),
        *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
        *("--service-account-issuer=tests", "--service-cluster-ip-range=10.0.0.0/24"),
        # Each of these needs a part of Kubernetes that is not running.
        *("--endpoint-reconciler-type=none", "--disable-admission-plugins=ServiceAccount"),
    ]


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    crds = sorted(Path(os.environ.get("PACELINE_CRDS", "/nowhere")).glob("*.yaml*"))
    if not crds:
        lacking("$PACELINE_CRDS is not a folder of CRDs. See docs/deployment.md.")
    folder, port, token = tmp_path_factory.mktemp("kubernetes"), free_port(), secrets.token_hex()
    url, etcd_url = f"https://127.0.0.1:{port}", f"http://127.0.0.1:{free_port()}"
    certificate = folder / "apiserver.crt"
    kubeconfig = {
        "clusters": [
            {"name": "c", "cluster": {"server": url, "certificate-authority": str(certificate)}}
        ],
        "users": [{"name": "u", "user": {"token": token}}],
        "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "x",
    }
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))

    with contextlib.ExitStack() as stack:
        stack.enter_context(running(etcd(folder, etcd_url), folder / "etcd.log"))
        stack.enter_context(running(api_server(folder, port, etcd_url, token), folder / "api.log"))
        wait_for((folder / "apiserver.key").exists, what=f"the API server; see {folder}")
        api = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=certificate),
            timeout=60,
            trust_env=False,
        )
        stack.enter_context(api)

        def ready():
            with contextlib.suppress(httpx.TransportError):
                return api.get("/readyz").is_success

        def established():
            statuses = [crd["status"] for crd in api.get(CRDS).json()["items"]]
            conditions = [c for status in statuses for c in status["conditions"] or ()]
            return sum(c["type"] == "Established" and c["status"] == "True" for c in conditions)

        wait_for(ready, what=f"the API server; see {folder}")
        for crd in crds:
            text = gzip.decompress(crd.read_bytes()) if crd.suffix == ".gz" else crd.read_bytes()
            headers = {"Content-Type": "application/yaml"}
            api.post(CRDS, content=text, headers=headers).raise_for_status()
        wait_for(lambda: established() == len(crds), what="the CRDs")
        yield Kubernetes(api, folder / "kubeconfig")


@pytest.mark.parametrize("name", ["defaults", "bare", "everything"])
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
    assert kubernetes.get(services)["items"] == []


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
