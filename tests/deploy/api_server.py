"""A real Kubernetes API server, with the CRDs in $PACELINE_CRDS."""

import contextlib
import gzip
import json
import os
import secrets
import ssl
from dataclasses import dataclass
from pathlib import Path

import httpx
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from benchmarks.harness.servers import free_port, wait_for
from tests.deploy.chart import program
from tests.rays import lacking, running

SERVICES = "10.96.0.0/24"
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


def api_server(folder, address, port, etcd_url, token):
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
        *(f"--bind-address={address}", f"--advertise-address={address}", f"--secure-port={port}"),
        *(f"--token-auth-file={folder}/tokens.csv", "--authorization-mode=RBAC"),
        *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
        *("--service-account-issuer=tests", f"--service-cluster-ip-range={SERVICES}"),
    ]


@contextlib.contextmanager
def started(folder, *flags, address="127.0.0.1"):
    crds = sorted(Path(os.environ.get("PACELINE_CRDS", "/nowhere")).glob("*.yaml*"))
    if not crds:
        lacking("$PACELINE_CRDS is not a folder of CRDs. See tests/README.md.")
    port, token = free_port(), secrets.token_hex()
    url, etcd_url = f"https://{address}:{port}", f"http://127.0.0.1:{free_port()}"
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
        command = [*api_server(folder, address, port, etcd_url, token), *flags]
        stack.enter_context(running(command, folder / "api.log"))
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
