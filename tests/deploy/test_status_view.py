from rich.console import Console

from actors.admission.serve_view import lack
from cluster.status import render
from cluster.traffic import Traffic

BUSY_REPLICA = {
    "id": "x8k2m4pq",
    "model": "chat",
    "group": "default",
    "state": "draining",
    "device": "NVIDIA A100-SXM4-80GB MIG 3g.40gb",
    "memory_bytes": 42e9,
    "chunk_size": 4096,
    "prefill_budget": 1536,
    "running": 1024,
    "backlog_tokens": 1_234_567,
    "free_blocks": 1,
    "total_blocks": 4,
    "gap_ms": 1250,
    "missing_gap": False,
    "warnings": [],
    "nodes": ["10.0.0.1"],
    "ranks": [{}],
    "host_cache_bytes": 0,
    "host_cache_tokens": 0,
    "prompt_tokens": {"on_device": 0, "loaded": 0, "computed": 0},
}
QUEUE = {"queued": 3, "queued_tokens": 9000, "queued_best_effort": 0}
QUEUE |= {"turns": 0, "working_set_sessions": 0}


def printed(renderable):
    console = Console(width=80, color_system=None)
    with console.capture() as capture:
        console.print(renderable)
    return capture.get().splitlines()


def view(replicas, **more):
    cluster = {"admission": QUEUE, "gateways": [{}], "models": {"chat": QUEUE}}
    cluster |= {"replicas": replicas, "speakers": [], "starting": {}, "refused_keys": []}
    cluster |= {"not_started": {}}
    return printed(render(cluster | more))


def test_replicas_that_are_still_starting_have_rows():
    assert [row.split() for row in view([], starting={"h100": 2})[-2:]] == [
        ["h100", "starting"]
    ] * 2


def test_a_replica_that_cannot_be_placed_says_what_it_lacks():
    each = {"GPU": 8, "CPU": 0.001}
    nodes = [{"GPU": 8, "CPU": 64}, {"GPU": 4, "CPU": 64}, {"CPU": 8}]
    needs = "A replica needs 2 workers at once, each with 8 GPU on one node."
    assert lack(each, 2, nodes, {}) == f"{needs} The cluster's nodes are large enough for 1."
    assert lack(each, 2, nodes * 2, {"GPU": 12}).endswith("the whole cluster has 12 GPU free.")
    assert view([], not_started={"big": "No room."})[-1] == "big has not started. No room."


def test_each_class_s_traffic_is_what_has_changed_between_scrapes():
    def page(seconds, gateway):
        rises = {
            'requests_total{outcome="good"': 3,
            'requests_total{outcome="late"': 1,
            **{
                f'gap_seconds_bucket{{le="{le}"': n
                for le, n in {0.02: 0, 0.04: 9, "+Inf": 9}.items()
            },
        }
        labels = f',class="agent",gateway="{gateway}"}}'
        return "".join(f"paceline_{s}{labels} {500 + n * seconds}\n" for s, n in rises.items())

    traffic = Traffic()
    traffic.observe(page(0, "a") + page(0, "gone"), 0)
    traffic.observe(page(10, "a") + page(10, "new"), 10)
    assert " ".join(printed(traffic.table())[-1].split()) == "agent 4.0 3.0 - - 30 ms 40 ms"


def test_in_80_columns_only_the_devices_name_is_cut():
    row = view([BUSY_REPLICA])[-1]
    assert row.startswith("x8k2m4pq draining A100-SXM4")
    assert " ".join(row.split()).endswith("42.0 GB 4,096 1,536 1,024 1,234,567 75% 1250 ms")


def test_sessions_add_the_hits_by_tier_and_the_working_set():
    found = {"on_device": 60, "loaded": 30, "computed": 10}
    replica = {"host_cache_bytes": 1e11, "host_cache_tokens": 750_000, "prompt_tokens": found}
    seats = {"working_set_sessions": 9, "working_set_tokens": 3, "working_set_limit_tokens": 4}
    turns = {"waiting_sessions": 2, "turns": 1200, "moved_turns": 7}
    assert view([BUSY_REPLICA | replica] * 2, admission=QUEUE | seats | turns)[-3:] == [
        "Host caches: 200.0 GB (1,500,000 tokens)",
        "Prompt tokens cached: 60% on devices, 30% in host caches",
        "Sessions in the working set: 9 (75% full), 2 waiting   Turns moved: 7 of 1,200",
    ]


def test_a_refused_key_is_shown():
    assert view([], refused_keys=["API key 2: [bold]"])[-1] == "API key 2: [bold]"


def test_an_empty_cluster_says_so():
    assert view([])[-1] == "No replica is ready."
