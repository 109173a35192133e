"""Compares Paceline's simulated capacity with a baseline's, on every case and under both rules."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from benchmarks.harness import workloads
from benchmarks.harness.results import Case, Results
from cluster.planning.pool import SimulationPool
from scheduler.simulation.cluster import Paceline
from scheduler.simulation.judging.capacity import Policy, Scenario
from scheduler.simulation.judging.summary import RunSummary
from scheduler.simulation.peers.search import Record


class Entrant(NamedTuple):
    """One of a case's baselines. The one with the highest capacity counts."""

    peer: Policy
    near_rps: float | None = None
    """A guess at its capacity, which saves runs."""


def compare(baselines: Callable[[str], Sequence[Entrant]]) -> Results:
    cases, notes = {}, []
    with SimulationPool() as pool:
        scenarios = {c: replace(workloads.scenario(c), runner=pool.run) for c in workloads.CASES}
        found = pool.each(lambda case: _both(scenarios[case], baselines(case)), scenarios)
    for (case, scenario), (ours, theirs) in zip(scenarios.items(), found, strict=True):
        ours_rps, limit_rps = ours.rate_rps if ours else 0.0, scenario.limit_rps
        cases[case] = Case(ours_rps, theirs.capacity_rps, "requests/s", "simulated", True)
        notes += [
            f"{case}: {ours_rps / limit_rps:.0%} of the steady-state limit, {limit_rps:.4g}",
            f"  ours: {_described(ours)}",
            f"  baseline: {_described(theirs.record)}; {theirs.winner}",
        ]
    notes.append("Step times rest on kernels timed by NVIDIA. Paceline has not run on those GPUs.")
    return Results(cases, notes)


def _both(
    scenario: Scenario, baselines: Sequence[Entrant]
) -> tuple[RunSummary | None, Record[Policy]]:
    search: Record[Policy] = Record(scenario)
    for peer, near_rps in baselines:
        search.enter([peer], near_rps)
    return scenario.at_capacity(Paceline()), search


def _described(run: RunSummary | None) -> str:
    if run is None:
        return "it sustains no rate"
    return f"{run.attainment:.1%} good, and {run.attainment_longest:.1%} of the longest prompts"
