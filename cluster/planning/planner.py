"""The capacity planner: from traces and a fleet to what each policy makes of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from cluster.planning.profiles import parse_fleet
from cluster.planning.traces.loading import load_traces
from scheduler.simulation.capacity import LEAST_OF_LIMIT, Policy, Scenario
from scheduler.simulation.cluster import Paceline
from scheduler.simulation.peers.routers import ROUTERS
from scheduler.simulation.peers.search import SHORT_GRID, best_at_rate, best_peer
from scheduler.simulation.scoring import Score
from scheduler.targets import Targets

DEFAULT_POLICIES = "paceline", *reversed(ROUTERS)
POLICIES = *DEFAULT_POLICIES, "best-peer"
# Where each curve is sampled, as shares of the steady-state limit.
CURVE_POINTS = 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 1.0, 1.2

Show = Callable[[str, float, Score], None]
Curve = list[tuple[float, float]]


@dataclass(frozen=True)
class Outcome:
    name: str
    policy: Policy
    rate_rps: float
    score: Score
    capacity_rps: float | None = None


@dataclass(frozen=True)
class Plan:
    fleet: str
    scenario: Scenario
    notes: Sequence[str]
    """What was assumed or left out in reading the traces."""

    def outcome(self, name: str, rate_rps: float | None, show: Show) -> Outcome:
        """A policy's run at this rate, or without one at its capacity."""
        scenario = replace(self.scenario, on_run=partial(show, name))
        if name in ROUTERS and rate_rps is not None:
            peer, score = best_at_rate(scenario, name, rate_rps)
            return Outcome(name, peer, rate_rps, score)

        policy: Policy = Paceline()
        if name == "best-peer":
            policy, capacity_rps = best_peer(scenario)
        elif name in ROUTERS:
            policy, capacity_rps = best_peer(scenario, [name], SHORT_GRID)
        elif rate_rps is None:
            capacity_rps = scenario.capacity_rps(policy)
        if rate_rps is not None:
            return Outcome(name, policy, rate_rps, scenario.run(policy, rate_rps))
        # With no capacity at all, a run at a light load shows what goes wrong.
        rate_rps = capacity_rps or 4 * LEAST_OF_LIMIT * scenario.limit_rps
        return Outcome(name, policy, rate_rps, scenario.run(policy, rate_rps), capacity_rps)

    def curves(self, outcomes: Sequence[Outcome], show: Show) -> dict[str, Curve]:
        """Attainment against rate, until it has fallen to a half."""
        curves = {}
        for outcome in outcomes:
            scenario = replace(self.scenario, on_run=partial(show, outcome.name))
            points = [(outcome.rate_rps, outcome.score.attainment)]
            for share in CURVE_POINTS:
                rate_rps = share * self.scenario.limit_rps
                points.append((rate_rps, scenario.run(outcome.policy, rate_rps).attainment))
                if points[-1][1] < 0.5:
                    break
            curves[outcome.name] = sorted(points)
        return curves


def policy_names(asked: Sequence[str] | None) -> list[str]:
    names = [name.strip().lower() for text in asked or () for name in text.split(",")]
    for name in names:
        if name not in POLICIES:
            raise ValueError(f"There is no policy {name!r}. Choose from {', '.join(POLICIES)}.")
    return list(dict.fromkeys(names or DEFAULT_POLICIES))


def load(
    paths: Sequence[Path],
    fleet: str,
    targets: Targets,
    first: int | None,
    time_unit: str | None,
    hash_block: int | None,
    seed: int,
) -> Plan:
    profiles = parse_fleet(fleet)
    workload, notes = load_traces(paths, first=first, time_unit=time_unit, hash_block=hash_block)
    return Plan(fleet, Scenario(workload, profiles, targets, seed), notes)
