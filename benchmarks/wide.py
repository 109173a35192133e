"""Simulated capacity of a large mixture of experts, whose data-parallel ranks step together."""

from dataclasses import replace

from benchmarks import peers
from benchmarks.harness import workloads
from benchmarks.harness.devices import WIDE, WIDE_TP
from benchmarks.harness.results import Case, Results
from cluster.planning.pool import SimulationPool
from scheduler.simulation.cluster import Paceline
from scheduler.simulation.judging.capacity import LEAST_OF_LIMIT, Policy, Scenario
from scheduler.simulation.peers.routed import Routed
from scheduler.simulation.peers.split import Split
from scheduler.simulation.peers.stock import StockSettings

# Closer than goodput's steps would take over 20 minutes, and the leads here are larger.
TOLERANCE = 0.02


def _entrants(case: str, scenario: Scenario) -> dict[str, tuple[Scenario, Policy, float | None]]:
    """Each has a guess at its capacity, which saves runs."""
    best, least_rps = peers.winners()[case], LEAST_OF_LIMIT * scenario.limit_rps
    assert best.split is not None
    one_rank = replace(scenario, fleet=[WIDE_TP.profile] * workloads.WIDE_REPLICAS)
    paced_split = Split(best.split.prefill_replicas, Paceline(), Paceline())
    entrants: dict[str, tuple[Scenario, Policy, float | None]] = {
        "Paceline": (scenario, Paceline(), None),
        "best router": (scenario, best.peer, best.near_rps or least_rps),
        "split": (scenario, best.split, best.split_rps or least_rps),
        "paced split": (scenario, paced_split, None),
        "paced TP8": (one_rank, Paceline(), None),
    }
    if case == "wide-chat":
        entrants["stock"] = scenario, Routed("vllm", {WIDE.gpu: StockSettings()}), None
    return entrants


def run() -> Results:
    with SimulationPool() as pool:
        entrants = {
            (case.removeprefix("wide-"), name): entrant
            for case in workloads.WIDE_CASES
            for name, entrant in _entrants(case, workloads.scenario(case)).items()
        }

        def capacity_rps(entrant: tuple[Scenario, Policy, float | None]) -> float:
            scenario, policy, near_rps = entrant
            return replace(scenario, runner=pool.run).capacity_rps(policy, near_rps, TOLERANCE)

        found = dict(zip(entrants, pool.each(capacity_rps, entrants.values()), strict=True))

    def against(traffic: str, baseline: str) -> Case:
        """A baseline that keeps up no rate counts as keeping up the lowest that was tried."""
        least_rps = LEAST_OF_LIMIT * entrants[traffic, baseline][0].limit_rps
        pair = found[traffic, "Paceline"], found[traffic, baseline] or least_rps
        return Case(*pair, "requests/s", "simulated", higher_is_better=True)

    cases = {
        "chat": against("chat", "best router"),
        "chat-stock": against("chat", "stock"),
        "blend": against("blend", "best router"),
    }
    notes = [
        f"{traffic}, {name}: {rps:.4g} requests/s, with {entrants[traffic, name][1]}"
        for (traffic, name), rps in found.items()
    ]
    notes.append("Step times rest on kernels timed by NVIDIA. Paceline has not run on those GPUs.")
    return Results(cases, notes)
