"""Simulated capacity for `chat` over many LoRA adapters, against a router that knows of them."""

import random
from dataclasses import replace

from benchmarks.harness import workloads
from benchmarks.harness.results import Case, Results
from cluster.planning.pool import SimulationPool
from scheduler.simulation.cluster import Paceline
from scheduler.simulation.judging.capacity import Policy, Scenario
from scheduler.simulation.peers.routed import Routed
from scheduler.simulation.workload import Workload

ADAPTERS, SLOTS = 64, 4
# A load of 100 ms, of which a tenth is taken to be the copy to the device.
READ_MS, COPY_MS = 90.0, 10.0
# Both sides are bound by slots, far below the limit at which a search would otherwise begin.
NEAR_RPS, TOLERANCE = 36.0, 0.04


def scenario() -> Scenario:
    chat, ids = workloads.scenario("chat"), range(1, ADAPTERS + 1)
    requests = chat.workload.requests
    chosen = random.Random(0).choices(ids, [1 / rank for rank in ids], k=len(requests))
    requests = [r._replace(adapter=adapter) for r, adapter in zip(requests, chosen, strict=True)]
    loads = {"adapter_read_ms": READ_MS, "adapter_load_ms": COPY_MS}
    fleet = [replace(p, adapter_slots=SLOTS, **loads) for p in chat.fleet]  # type: ignore[arg-type]
    return replace(chat, workload=Workload(requests, chat.workload.span_tokens), fleet=fleet)


def run() -> Results:
    with SimulationPool() as pool:
        pooled = replace(scenario(), runner=pool.run)
        policies: list[Policy] = [Paceline(), Routed("adapter-affinity")]
        ours_rps, theirs_rps = pool.each(
            lambda policy: pooled.capacity_rps(policy, NEAR_RPS, TOLERANCE), policies
        )
    note = "Step times rest on kernels timed by NVIDIA, and leave out an adapter's own arithmetic."
    case = Case(ours_rps, theirs_rps, "requests/s", "simulated", True)
    return Results({"capacity": case}, [note])
