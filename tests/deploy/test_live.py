"""Serve configs on a separately started Ray, in a network namespace since they listen widely.

Each test deploys what it needs. In this order, most find it already there.
"""

import contextlib
import json
import math
import re
import shutil
import socket
import sys
from pathlib import Path

import httpx
import psutil
import pytest
import yaml
from huggingface_hub import try_to_load_from_cache
from prometheus_client.parser import text_string_to_metric_families

from actors.config.settings import Timeouts
from benchmarks.harness.servers import ROOT, START_S, wait_for
from cluster.config import DEFAULT_MODEL
from tests import rays
from tests.deploy import live
from tests.deploy.chart import run
from tests.deploy.clients import Clients
from tests.deploy.live import JOB, KEY, URL, alive, cluster, engines, get, modelled_release
from tests.manual.pages import Page
from tests.released.names import RELEASES, offered

pytestmark = [pytest.mark.engine, pytest.mark.timeout(1500)]


def with_a_broken_model(folder):
    models = {"broken": {"model": str(folder)}, "sound": {"model": DEFAULT_MODEL}}
    return modelled_release(models=models)


@pytest.fixture(scope="module")
def serve(warm):
    release = modelled_release()
    # Two pods of each group: an update starts the new gateway before it stops the old.
    releases = release, with_a_broken_model("/empty")
    groups = [group for each in releases for group in each.cluster["workerGroupSpecs"]]
    resources = {name: 2 for group in groups for name in group["resources"] if name.islower()}
    resources["card"] = 1
    flags = [f"--resources={json.dumps(resources)}", "--num-cpus=2", "--num-gpus=0"]
    flags += ["--include-dashboard=true", "--dashboard-agent-listen-port=52365"]
    with (
        rays.namespace() as namespace,
        namespace.entered(),
        rays.node(*flags, variables=live.pod_variables(release) | warm.variables) as node,
    ):
        yield live.Serve(node)


@pytest.fixture
def clients(serve):
    with Clients(URL, KEY) as clients:
        yield clients


def autoscaled(drain_s, **scaling):
    scaling = {"max_replicas": 2, "upscale_delay_s": 1, "downscale_delay_s": 3} | scaling
    return modelled_release(drain_s, groups={"default": {"autoscaling": scaling}})


def occupy_every_replica(clients):
    wait_for(lambda: not any(replica["running"] for replica in cluster()["replicas"]), what="idle")
    while not all(replica["running"] for replica in cluster()["replicas"]):
        assert len(clients.held) < 32, "A replica is given no streams."
        clients.hold()
    clients.repeat(prompt_tokens=200, output_tokens=10)


def ask(service_class="default", **fields):
    request = {"prompt": "The capital of France is", "max_tokens": 4, "temperature": 0} | fields
    headers = {"x-api-key": KEY, "X-Service-Class": service_class, "X-Session-ID": "mine"}
    options = {"headers": headers, "timeout": 120, "trust_env": False}
    return httpx.post(f"{URL}/v1/completions", json=request, **options)


def test_cpu_config_answers_takes_targets_and_classes_in_place_and_stops_when_idle(serve, tmp_path):
    file = ROOT / "deploy" / "serve" / "cpu.yaml"
    serve.command("run", "--non-blocking", file)
    serve.settle(replicas=1)
    assert "Paris" in ask().json()["choices"][0]["text"]
    assert ask("agent").status_code == 400

    (gateway,) = cluster()["gateways"]
    before, config = engines(), yaml.safe_load(file.read_text())
    config["applications"][0]["deployments"][0]["user_config"] |= {
        "gap_ms": 900,
        "classes": {"agent": {"gap_ms": 2000}},
    }
    (tmp_path / "changed.yaml").write_text(json.dumps(config))
    serve.command("deploy", tmp_path / "changed.yaml")
    wait_for(lambda: cluster()["replicas"][0]["gap_ms"] == 900)
    wait_for(lambda: ask("agent").is_success, what="the new class")
    serve.settle(replicas=1)
    assert engines() == before and alive([gateway["pid"]])

    # Serve itself would restart every actor at any change to the arguments.
    config["applications"][0]["args"]["limits"] = {"n": 7}
    (tmp_path / "changed.yaml").write_text(json.dumps(config))
    serve.command("deploy", tmp_path / "changed.yaml")
    wait_for(lambda: not alive([gateway["pid"]]), START_S, "the gateway to be replaced")
    assert engines() == before

    # A change to the engine's flags stops the replica, and this one is what the next test needs.
    serve.submit(modelled_release())
    wait_for(lambda: not before & engines(), START_S, "the drain to begin")
    wait_for(lambda: not alive(before), Timeouts().drain_s / 2, "an exit well within the drain")


def test_charts_config_passes_its_probes_and_its_test_hook(serve):
    release = serve.deploy(replicas=1)
    for pod in release.pods:
        for kind in ("livenessProbe", "readinessProbe"):
            probe = release.container(pod)[kind]
            if page := probe.get("httpGet"):
                assert get(page["path"], f"http://127.0.0.1:{page['port']}", key="none").is_success
            else:
                socket.create_connection(("127.0.0.1", probe["tcpSocket"]["port"])).close()
    assert get("/v1/models", key="wrong").status_code == 401

    (hook,) = release.spec("Pod")["containers"]
    variables = {"PACELINE_API_KEY_0": KEY, "PACELINE_URL": URL}
    assert "answers" in run(sys.executable, *hook["command"][1:], env=variables)


def test_manual_lists_the_metrics_that_there_are(serve):
    serve.deploy(replicas=1)
    names = {
        family.name + "_total" * (family.type == "counter")
        for family in text_string_to_metric_families(get("/metrics").text)
    }
    rows = re.findall(r"^\| `(paceline_\w+)`", (ROOT / "docs/operations.md").read_text(), re.M)
    assert set(rows) == {name for name in names if not name.startswith("vllm:")}


def test_the_metrics_and_fields_of_every_release_are_still_there(serve):
    serve.deploy(replicas=1)
    families = text_string_to_metric_families(get("/metrics").text)
    names = {family.name + "_total" * (family.type == "counter") for family in families}
    now = cluster()
    (replica,), (gateway,) = now["replicas"], now["gateways"]
    parts = {"admission": now["admission"], "gateway": gateway, "replica": replica}
    parts |= {"step_time": replica["step_time"], "metrics": names}
    for release in RELEASES:
        for part, fields in offered(release)["live"].items():
            assert set(fields) <= set(parts[part])


def test_dashboards_and_alerts_find_their_series(serve, clients, tmp_path):
    release = serve.deploy(replicas=1)
    queries = [
        target["expr"].replace("$job", JOB).replace("$__rate_interval", "1m")
        for file in (ROOT / "deploy" / "grafana").iterdir()
        for panel in json.loads(file.read_text())["panels"]
        for target in panel.get("targets", ())
    ]
    (group,) = release.spec("PrometheusRule")["groups"]
    selectors = [s for rule in group["rules"] for s in re.findall(r"\w+\{.*?\}", rule["expr"])]
    assert queries and len(selectors) >= len(group["rules"])

    with live.prometheus(release, tmp_path) as prometheus:
        clients.repeat(prompt_tokens=500, output_tokens=10)
        # Traffic between two scrapes gives every rate something to show.
        answers = f'sum(increase(paceline_requests_total{{job="{JOB}"}}[1m])) > 3'
        turns = f'sum(increase(paceline_turns_total{{job="{JOB}"}}[1m])) > 0'

        conversation = list(range(1000, 1600))

        def scraped():
            conversation.append(1000)
            assert ask(prompt=conversation).is_success
            return prometheus.values(answers) and prometheus.values(turns)

        clients.wait_for(scraped, "scrapes")

        def shows_something(query):
            """Nothing is spoken here, and a percentile of no events is a series of NaN."""
            values = prometheus.values(query)
            return values if "first_audio" in query else any(map(math.isfinite, values))

        assert not [query for query in queries + selectors if not shows_something(query)]
        assert prometheus.values("up") == [1]

        def rules():
            return prometheus.api("rules")["groups"][0]["rules"]

        wait_for(lambda: all(rule["health"] != "unknown" for rule in rules()))
        assert {rule["health"] for rule in rules()} == {"ok"}


def test_a_few_huge_prompts_add_a_replica_and_restart_none(serve, clients):
    serve.deploy(replicas=1)
    before = engines()
    serve.submit(autoscaled(drain_s=1, downscale_delay_s=300))
    for _ in range(2):
        clients.repeat(prompt_tokens=30_000, output_tokens=2)
    clients.wait_for(lambda: len(engines()) == 2, "a second replica")
    assert engines() > before


def test_rolling_update_fails_no_request_and_moves_long_streams(serve, clients, tmp_path):
    release = serve.deploy(replicas=2)
    old = engines() | {cluster()["admission"]["pid"]}
    with live.prometheus(release, tmp_path) as prometheus:
        occupy_every_replica(clients)
        serve.submit(modelled_release(replicas=2, drain_s=2))
        clients.wait_for(lambda: not alive(old) and len(engines()) == 2, "the new replicas")
        clients.await_progress()

        gateways = "count(count by (gateway) (count_over_time(paceline_requests_total[1h]))) == 2"
        clients.wait_for(lambda: prometheus.values(gateways), "a scrape of the new gateway")
        for counter in ("paceline_requests_total", "paceline_prefill_tokens_total"):
            assert prometheus.values(f"sum(resets({counter}[1h]))") == [0]


def test_cheap_streams_give_a_replica_back_and_lose_nothing(serve, clients):
    serve.deploy(replicas=2, drain_s=2)
    before = engines()
    occupy_every_replica(clients)
    while len(clients.held) < 12:
        clients.hold()
    serve.submit(autoscaled(drain_s=2))
    clients.wait_for(lambda: len(alive(before)) == 1, "a replica to stop")
    clients.await_progress()
    assert engines() < before


def test_new_weights_roll_out_with_no_failed_request_unless_they_cannot_start(
    serve, clients, tmp_path
):
    def release(*flags):
        named = "--served-model-name", DEFAULT_MODEL
        return modelled_release(2, [*named, *flags], model=str(tmp_path), replicas=1)

    cached = Path(try_to_load_from_cache(DEFAULT_MODEL, "config.json")).parent
    for file in cached.glob("*.json"):
        shutil.copy(file, tmp_path)
    serve.deploy(replicas=1, drain_s=2)
    old_engine, (old_gateway,) = engines(), cluster()["gateways"]
    clients.repeat(prompt_tokens=200, output_tokens=10)
    with Clients(URL, KEY) as lasting:
        lasting.hold()
        serve.submit(release("--additional-config", '{"modelled_gpu": {"layout": "wrong"}}'))
        clients.wait_for(lambda: "not a KV layout" in str(cluster()["not_started"]), "the reason")
        clients.await_progress()
        assert engines() == old_engine

        serve.submit(release())
        clients.wait_for(lambda: engines() - old_engine, "the new replica")
        listening = psutil.Process(old_gateway["pid"]).net_connections
        clients.wait_for(
            lambda: not any(c.laddr.port == 8000 and not c.raddr for c in listening()), "the move"
        )
        clients.await_progress()
        # No other replica can continue this stream, and it has far outlasted `drain_s`.
        mark = len(lasting.held[0]) + 150
        lasting.wait_for(lambda: len(lasting.held[0]) > mark, "more tokens")
        assert alive(old_engine)
    clients.wait_for(lambda: not alive([*old_engine, old_gateway["pid"]]), "the old actors to go")
    clients.await_progress()


def test_models_at_zero_take_turns_on_one_card_and_live_settings_restart_nothing(serve, tmp_path):
    def deploy():
        application = {"name": "paceline", "import_path": "cluster:build_app", "args": args}
        serve.put(
            {"proxy_location": "Disabled", "applications": [application | {"route_prefix": None}]}
        )

    def awake():
        return [(r["model"], r["gap_ms"], r["pid"]) for r in cluster()["replicas"]]

    page = Page("rollout")
    args = yaml.safe_load(page.files["fleet.yaml"]) | {"port": 8000, "vllm_args": live.FLAGS}
    args |= {"api_keys": [{"key": KEY}], "gateways": 1}
    for model in args["models"].values():
        model["autoscaling"] = {"min_replicas": 0, "max_replicas": 1}
        model["groups"] = {"default": {"resources": {"card": 1}}}
    deploy()
    serve.settle(replicas=1)
    (gateway,), ((first, *_),) = cluster()["gateways"], awake()
    (asleep,) = args["models"].keys() - {first}
    assert ask(model=asleep).json()["model"] == asleep
    ((_, _, worker),) = awake()

    args["models"][asleep] |= {"gap_ms": 333, "autoscaling": {"max_replicas": 1}}
    args |= {"classes": {"bulk": {"best_effort": True}}}
    args["aliases"] = {"chat": asleep}
    deploy()
    wait_for(lambda: awake() == [(asleep, 333, worker)], what="the new gap")
    assert ask("bulk", model="chat").json()["model"] == asleep
    assert cluster()["gateways"] == [gateway]
    (tmp_path / ".curlrc").write_text(f'header = "x-api-key: {KEY}"')
    page.follow(
        tmp_path, url=URL, varies=r"chat-v\d", needs=["curl", "jq"], CURL_HOME=str(tmp_path)
    )


def test_a_model_that_cannot_be_loaded_says_why_and_leaves_the_other_served(serve, tmp_path):
    serve.submit(with_a_broken_model(tmp_path))

    def serving():
        with contextlib.suppress(httpx.TransportError):
            return ask(model="sound").is_success

    wait_for(serving, START_S, "the sound model")

    def explained():
        """Until it stops, the old gateway shares the port, and has only heard of these names."""
        assert ask(model="sound").status_code in (200, 503)
        refusal = ask(model="broken")
        assert refusal.status_code == 503
        return "config.json" in refusal.json()["error"]["message"]

    wait_for(lambda: all(explained() for _ in range(10)), START_S, "the new gateway's reason")
    assert get("/health").is_success
