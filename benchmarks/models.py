"""A gateway's memory and start-up time with five models, against the same with one."""

import time

import psutil

from benchmarks.harness import servers
from benchmarks.harness.results import Case, Results
from cluster.config import DEFAULT_MODEL

FIVE = DEFAULT_MODEL, servers.EMBEDDER, servers.RERANKER, DEFAULT_MODEL, servers.EMBEDDER


def _measure(count: int) -> tuple[float, float, float]:
    """The engines start beside it on the same cores, so its own CPU time is the fairer figure."""
    models = {f"model-{n}": {"model": model} for n, model in enumerate(FIVE[:count])}
    began_s = time.monotonic()
    with servers.paceline(config={"models": models}) as server:
        took_s = time.monotonic() - began_s
        gateway = psutil.Process(server.cluster()["gateways"][0]["pid"])
        copies_bytes = sum(child.memory_full_info().uss for child in gateway.children())
        return (
            (gateway.memory_info().rss + copies_bytes) / 2**20,
            sum(gateway.cpu_times()[:2]),
            took_s,
        )


def run() -> Results:
    (one_mb, one_s, one_wall_s), (five_mb, five_s, five_wall_s) = _measure(1), _measure(5)
    cases = {
        "memory": Case(five_mb, one_mb, "MB", "measured", False),
        "start-up": Case(five_s, one_s, "CPU s", "measured", False),
    }
    note = f"The cluster started in {five_wall_s:.0f} s with five, and {one_wall_s:.0f} with one."
    return Results(cases, [note])
