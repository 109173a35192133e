"""Simulated capacity for `chat` over many LoRA adapters, against two-choices routing."""

import random
from dataclasses import replace

from benchmarks.harness import workloads
from benchmarks.harness.results import Case, Results
from cluster.planning.pool import SimulationPool
from scheduler.simulation.cluster import Paceline
from scheduler.simulation.judging.capacity import Policy, Scenario
from scheduler.simulation.peers.routed import Routed
from scheduler.simulation.workload import Workload

ADAPTERS, SLOTS, LOAD_MS = 64, 4, 100.0


def scenario() -> Scenario:
    chat, ids = workloads.scenario("chat"), range(1, ADAPTERS + 1)
    requests = chat.workload.requests
    chosen = random.Random(0).choices(ids, [1 / rank for rank in ids], k=len(requests))
    requests = [r._replace(adapter=adapter) for r, adapter in zip(requests, chosen, strict=True)]
    fleet = [replace(p, adapter_slots=SLOTS, adapter_load_ms=LOAD_MS) for p in chat.fleet]
    return replace(chat, workload=Workload(requests, chat.workload.span_tokens), fleet=fleet)


def run() -> Results:
    with SimulationPool() as pool:
        pooled = replace(scenario(), runner=pool.run)
        # Both are bound by slots, far below the limit at which a search would otherwise begin.
        policies: list[Policy] = [Paceline(), Routed("two-choices")]
        ours_rps, theirs_rps = pool.each(lambda policy: pooled.capacity_rps(policy, 4.0), policies)
    note = "Step times rest on kernels timed by NVIDIA, and leave out an adapter's own arithmetic."
    return Results(
        {"capacity": Case(ours_rps, theirs_rps, "requests/s", "simulated", True)}, [note]
    )
