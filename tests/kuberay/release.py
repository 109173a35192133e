"""One Helm release on the modelled GPU, as its operator and its clients see it."""

import contextlib
import time

import httpx

from benchmarks.harness.servers import http_get, modelled_flags, wait_for
from tests.deploy.chart import helm
from tests.kuberay.kubelet import MERGE

PATIENCE_S = 600
CORE, RAY = "/api/v1/namespaces/models", "/apis/ray.io/v1/namespaces/models"
KEYS = {name: f"the-key-of-{name}" for name in ("search", "jobs", "late")}


def key(name):
    return {"secret": {"name": "keys", "key": name}, "tenant": name}


class Installed:
    def __init__(self, kubelet):
        self.kubelet, self.kubernetes = kubelet, kubelet.kubernetes
        self.flags = self.kubernetes.namespace("models")
        secret = {"metadata": {"name": "keys"}, "stringData": KEYS}
        self.kubernetes.api.post(f"{CORE}/secrets", json=secret).raise_for_status()
        self._values = {
            "device": "cpu",
            "gateways": 1,
            # Slow, so that streams cost the machine little.
            "vllm_args": modelled_flags(slowdown=8),
            "api_keys": [key("search"), key("jobs")],
            "timeouts": {"drain_s": 2, "gateway_drain_s": 30},
            "modelCache": {"persistentVolumeClaim": {"claimName": "models"}},
            # A name that KubeRay would take for a count of GPUs.
            "groups": {"one-gpu": {"replicas": 1}},
        }
        helm("install", self._values, *self.flags)
        self.url = self.url_of("llm-paceline")

    def upgrade(self, **changes):
        self._values |= changes
        helm("upgrade", self._values, *self.flags)

    def url_of(self, service):
        return (
            f"http://{self.kubernetes.get(f'{CORE}/services/{service}')['spec']['clusterIP']}:8000"
        )

    def patch(self, path, changes):
        self.kubernetes.api.patch(path, json=changes, headers=MERGE).raise_for_status()

    def wait_for(self, condition, what, clients=None):
        def check():
            time.sleep(0.5)
            self.kubelet.check()
            if clients:
                clients.wait_for(lambda: True, what)
            return condition()

        return wait_for(check, PATIENCE_S, f"{what}; see {self.kubelet.folder}")

    def get(self, path, key="search", url=None):
        return http_get((url or self.url) + path, headers={"x-api-key": KEYS[key]})

    def answers(self, url=None):
        with contextlib.suppress(httpx.TransportError):
            return self.get("/health", url=url).is_success

    def replicas(self):
        return [r for r in self.get("/cluster").json()["replicas"] if r["state"] == "ready"]

    def is_ready(self):
        status = self.kubernetes.get(f"{RAY}/rayservices/llm-paceline").get("status", {})
        return _is_ready(status)

    def clusters(self):
        return [c["metadata"]["name"] for c in self.kubernetes.get(f"{RAY}/rayclusters")["items"]]

    def pods(self, component=None, *, ready=False):
        selector = "app.kubernetes.io/component" + (f"={component}" if component else "")
        pods = self.kubernetes.get(f"{CORE}/pods?labelSelector={selector}")["items"]
        if ready:
            pods = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
        return [pod for pod in pods if not ready or _is_ready(pod["status"])]

    def evict(self, pod, *, dry_run=False):
        """The status of the request that `kubectl drain` makes. A disruption budget gives 429."""
        name = pod["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"{CORE}/pods/{name}/eviction" + "?dryRun=All" * dry_run
        return self.kubernetes.api.post(path, json=eviction).status_code


def _is_ready(status):
    return any((c["type"], c["status"]) == ("Ready", "True") for c in status.get("conditions", ()))
