"""How fast an endless job runs on a fleet that must also keep up `blend`."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from benchmarks import peers
from benchmarks.harness import workloads
from benchmarks.harness.results import Case, Results
from cluster.planning.pool import SimulationPool
from scheduler.simulation.cluster import Paceline
from scheduler.simulation.judging.capacity import Policy, Scenario, Trial
from scheduler.simulation.judging.limit import limit_rps
from scheduler.simulation.peers.grids import neighbours
from scheduler.simulation.peers.routed import Routed
from scheduler.simulation.peers.search import likely_peers
from scheduler.simulation.peers.stock import StockSettings
from scheduler.simulation.workload import EndlessJob, Request, Workload

SHARE_OF_PEER = 0.8
PROMPT_TOKENS, OUTPUT_TOKENS = 2000, 500
# What `paceline batch` keeps open for each replica.
OUR_CONCURRENCY = 256
CONCURRENCIES = 1, 2, 3, 4, 6, 8, 12, 16, 20, 24, 32, 40, 48, 64, 80, 96, 128, 160, 192, 256


class Best(NamedTuple):
    tokens_per_s: float = 0.0
    how: str = "no setting keeps the other requests good"


def run(pool: SimulationPool) -> Results:
    blend, winner = replace(workloads.scenario("blend"), runner=pool.run), peers.winners()["blend"]
    rate_rps = SHARE_OF_PEER * blend.capacity_rps(winner.peer, winner.near_rps)
    ours = job_speed(blend, Paceline(), rate_rps, OUR_CONCURRENCY)
    routers = dict.fromkeys([winner.peer.router, "lmetric"])
    entrants = [winner.peer, *_around(winner.peer), *likely_peers(blend, routers)]
    shared, split = _by_priority(blend, entrants, rate_rps), _split(blend, entrants, rate_rps)
    cases = {
        "batch-fill": Case(ours, max(shared, split).tokens_per_s, "tokens/s", "simulated", True),
        "fleet-use": Case(_use(blend, rate_rps, ours), 1.0, "of the limit", "simulated", True),
    }
    notes = [
        f"batch-fill: blend arrives at {rate_rps:.1f} requests/s.",
        f"  priority scheduling: {shared.tokens_per_s:,.0f} tokens/s; {shared.how}",
        f"  a split fleet: {split.tokens_per_s:,.0f} tokens/s; {split.how}",
    ]
    return Results(cases, notes)


def job_speed(scenario: Scenario, policy: Policy, rate_rps: float, concurrency: int) -> float:
    """Prompt and output tokens a second, or 0 if the other requests do not stay good."""
    with_job = replace(scenario, endless=EndlessJob(PROMPT_TOKENS, OUTPUT_TOKENS, concurrency))
    summary = with_job.summary(Trial(policy, rate_rps, must_sustain=True))
    return sum(summary.endless_rates) if summary.sustained else 0.0


def _around(peer: Routed) -> list[Routed]:
    ((device, settings),) = peer.stock.items()
    return [replace(peer, stock={device: other}) for other in neighbours(settings)]


def _by_priority(blend: Scenario, entrants: Iterable[Routed], rate_rps: float) -> Best:
    """Each entrant starts at the concurrency of the record, and goes up until it fails."""
    best, lowest, waiting, tried = Best(), 0, list(entrants), set()
    while waiting:
        if str(peer := waiting.pop(0)) in tried:
            continue
        tried.add(str(peer))
        for index in range(lowest, len(CONCURRENCIES)):
            if not (speed := job_speed(blend, peer, rate_rps, CONCURRENCIES[index])):
                break
            if speed > best.tokens_per_s:
                best, lowest = Best(speed, f"{CONCURRENCIES[index]} a replica; {peer}"), index
                waiting += _around(peer)
    return best


def _split(blend: Scenario, entrants: list[Routed], rate_rps: float) -> Best:
    """`blend` gets the fewest replicas that any entrant needs, and the job has the rest alone."""
    device, total = blend.fleet[0], len(blend.fleet)
    needed = total
    while needed > 1:
        smaller = replace(blend, fleet=[device] * (needed - 1))
        trials = (Trial(peer, rate_rps, must_sustain=True) for peer in entrants)
        with closing(smaller.summaries(trials)) as summaries:
            if not any(summary.sustained for summary in summaries):
                break
        needed -= 1
    # A token every second marks the passing of time, and costs the job nothing.
    clock = Workload([Request(1000.0 * second, 1, 1) for second in range(400)])
    alone = replace(blend, workload=clock, fleet=[device])
    speeds = (
        replace(alone, endless=EndlessJob(PROMPT_TOKENS, OUTPUT_TOKENS, concurrency))
        .summary(Trial(Routed("lmetric", {device.name: StockSettings(budget)}), 1.0))
        .endless_rates
        for budget in (1024, 2048, 8192)
        for concurrency in CONCURRENCIES[-4:]
    )
    return Best((total - needed) * max(map(sum, speeds)), f"{total - needed} replicas for the job")


def _use(blend: Scenario, rate_rps: float, job_tokens_per_s: float) -> float:
    """The rate of all that was served, over the steady-state limit for that mix of requests."""
    job_rps, requests = job_tokens_per_s / (PROMPT_TOKENS + OUTPUT_TOKENS), blend.workload.requests
    job = [Request(0.0, PROMPT_TOKENS, OUTPUT_TOKENS)] * round(len(requests) * job_rps / rate_rps)
    mix = Workload([*requests, *job], blend.workload.span_tokens)
    return (rate_rps + job_rps) / limit_rps(mix, blend.fleet, blend.gap_ms)
