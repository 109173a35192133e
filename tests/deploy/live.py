"""A Ray that stands in for the chart's pods, and a Prometheus that stands in for the operator's."""

import contextlib
import json
import os
import secrets
import time

import httpx
import psutil

from benchmarks.harness.servers import BIN, START_S, free_port, http_get, modelled_flags, wait_for
from tests.deploy.chart import program, render, run
from tests.rays import running

URL = "http://127.0.0.1:8000"
APPLICATIONS = "http://127.0.0.1:8265/api/serve/applications/"
KEY = "a-key"
RAY_TOKEN = secrets.token_hex(32)
JOB = "models/llm-paceline"
# Slow, so that streams cost the machine little.
FLAGS = modelled_flags(slowdown=4)


def modelled_release(drain_s=1, flags=(), **values):
    return render(
        device="cpu",
        gateways=1,
        vllm_args=[*FLAGS, *flags],
        # One Ray node cannot mount volumes. `make test-kuberay` has the chart's own keys.
        env=[{"name": "PACELINE_API_KEY", "value": KEY}],
        # A change to the second of these restarts every actor.
        timeouts={"drain_s": drain_s, "link_s": 9 + drain_s, "notice_s": 1},
        # Its metric exists only with it.
        request_log="/dev/null",
        monitoring={"monitors": True, "alerts": True},
        **values,
    )


def pod_variables(release):
    """The pods' variables, without those that name a volume, and with Ray's logs in its folder."""
    variables = {name: v for pod in release.pods for name, v in release.variables(pod).items()}
    del variables["RAY_LOG_TO_STDERR"]
    variables["RAY_AUTH_TOKEN"] = RAY_TOKEN  # KubeRay sets this one.
    return {name: value for name, value in variables.items() if not value.startswith("/models")}


def get(path, url=URL, key=KEY):
    headers = {"Authorization": f"Bearer {key}"}
    return http_get(url + path, headers=headers)


def cluster():
    def fetch():
        with contextlib.suppress(httpx.TransportError):
            return (response := get("/cluster")).is_success and response.json()

    return wait_for(fetch, START_S, "/cluster")


def engines():
    """The process of each ready replica's engine."""
    return {r["engine_pid"] for r in cluster()["replicas"] if r["state"] == "ready"}


def alive(pids):
    return set(filter(psutil.pid_exists, pids))


class Serve:
    def __init__(self, node):
        self._node = node
        self._token = node.environment["RAY_AUTH_TOKEN"]

    def command(self, *words):
        addresses = {"RAY_ADDRESS": self._node.address, "HOME": str(self._node.folder)}
        run(BIN / "serve", *words, env=os.environ | self._node.environment | addresses)

    def submit(self, release):
        self.put(release.serve_config)

    def put(self, config):
        """As KubeRay does."""
        headers = {"Authorization": f"Bearer {self._token}"}
        response = httpx.put(
            APPLICATIONS, json=config, headers=headers, timeout=120, trust_env=False
        )
        assert response.is_success, response.text

    def settle(self, replicas):
        """Waits until nothing is starting or stopping."""

        def settled():
            time.sleep(0.5)  # Each answer costs the controller a good deal.
            app = get("", APPLICATIONS, self._token).json()["applications"]["paceline"]
            parts = app["deployments"].values()
            assert app["status"] != "DEPLOY_FAILED", [part["message"] for part in (app, *parts)]
            states = [replica["state"] for part in parts for replica in part["replicas"]]
            # Beside the workers, there are admission and one gateway.
            return app["status"] == "RUNNING" and states == ["RUNNING"] * (replicas + 2)

        wait_for(settled, START_S, f"Serve; see {self._node.folder}")
        wait_for(lambda: len(engines()) == replicas and get("/health").is_success)

    def deploy(self, replicas, **values):
        self.submit(release := modelled_release(replicas=replicas, **values))
        self.settle(replicas)
        return release


class Prometheus:
    def __init__(self, url):
        self._url = url

    def api(self, path, **params):
        response = http_get(f"{self._url}/api/v1/{path}", params=params)
        assert response.is_success, response.text
        return response.json()["data"]

    def values(self, query):
        return [float(series["value"][1]) for series in self.api("query", query=query)["result"]]


@contextlib.contextmanager
def prometheus(release, folder):
    """Scrapes by the chart's ServiceMonitor, as if the Service had two pods, with its rules."""
    (endpoint,) = release.spec("ServiceMonitor")["endpoints"]
    relabelings = [
        {key.replace("targetLabel", "target_label"): value for key, value in step.items()}
        for step in endpoint["relabelings"]
    ]
    # What the cluster's DNS and the Service would make of the Service's name.
    service = {"source_labels": ["__address__"], "regex": r"llm-paceline\.models\.svc:8000"}
    relabelings.append(service | {"target_label": "__address__", "replacement": "127.0.0.1:8000"})
    pods = [{"targets": [f"127.0.0.{n}:8000"], "labels": {"pod": f"gateway-{n}"}} for n in (2, 3)]
    assert endpoint["authorization"]["credentials"]["key"] == "auth_token"
    job = {"job_name": "monitor", "static_configs": pods, "relabel_configs": relabelings}
    config = {
        "global": {"scrape_interval": "2s", "evaluation_interval": "2s"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [job | {"authorization": {"credentials": RAY_TOKEN}}],
    }
    (folder / "prometheus.yaml").write_text(json.dumps(config))
    (folder / "rules.yaml").write_text(json.dumps(release.spec("PrometheusRule")))
    address, log = f"127.0.0.1:{free_port()}", folder / "prometheus.log"
    command = [
        *(program("prometheus"), f"--config.file={folder}/prometheus.yaml"),
        *(f"--storage.tsdb.path={folder}/data", f"--web.listen-address={address}"),
    ]
    with running(command, log):
        wait_for(lambda: "ready to receive" in log.read_text(), what=f"Prometheus; see {log}")
        yield Prometheus(f"http://{address}")
