"""The capacity planner: from a workload and a fleet to what each policy makes of them."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from cluster.planning.profiles import describe_fleet
from scheduler.simulation.cluster import Paceline
from scheduler.simulation.judging.binding import Bound, bound_by
from scheduler.simulation.judging.capacity import LEAST_OF_LIMIT, Policy, Scenario, Trial
from scheduler.simulation.judging.fleet_size import fewest_replicas
from scheduler.simulation.judging.summary import RunSummary
from scheduler.simulation.peers.search import (
    ALL_ROUTERS,
    PeerSearch,
    best_at_rate,
    likely_peers,
)
from scheduler.simulation.peers.split_search import likely_splits, tune_split
from scheduler.simulation.workload import Profile

DEFAULT_POLICIES = "paceline", *ALL_ROUTERS
POLICIES = *DEFAULT_POLICIES, "sticky", "best-peer", "split"
# What binds a capacity is looked for this far above it.
PAST_CAPACITY = 1.1
# With no capacity at all, a run at this share of the steady-state limit shows what goes wrong.
LIGHT_LOAD = 4 * LEAST_OF_LIMIT
# A plot samples these shares of a policy's capacity, and then these of the limit.
AROUND_CAPACITY = 0.6, 0.8, 0.9, 1.0, 1.05, 1.1, 1.2
AROUND_LIMIT = 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 1.0, 1.1, 1.25
# A plotted line ends once it has fallen below this attainment.
LEAST_PLOTTED = 0.5


@dataclass(frozen=True)
class Outcome:
    """One policy's run on one fleet: a row of the planner's table."""

    name: str
    policy: Policy
    scenario: Scenario
    summary: RunSummary
    capacity_rps: float | None = None

    @property
    def fleet(self) -> str:
        return describe_fleet(self.scenario.fleet)


def policy_names(asked: Sequence[str]) -> list[str]:
    names = [name.strip().lower() for text in asked for name in text.split(",")]
    for name in names:
        if name not in POLICIES:
            raise ValueError(f"There is no policy {name!r}. Choose from {', '.join(POLICIES)}.")
    return list(dict.fromkeys(names))


def at_rate(scenario: Scenario, name: str, rate_rps: float) -> Outcome:
    """One replay of the trace."""
    if name in ALL_ROUTERS:
        peer, summary = best_at_rate(scenario, name, rate_rps)
        return Outcome(name, peer, scenario, summary)
    if name == "split":
        trials = [Trial(split, rate_rps, repeat=False) for split in likely_splits(scenario)]
        runs = zip(trials, scenario.summaries(trials), strict=True)
        trial, summary = max(runs, key=lambda run: run[1].attainment)
        return Outcome(name, trial.policy, scenario, summary)
    policy = Paceline() if name == "paceline" else _tuned(scenario, name)[0]
    return Outcome(name, policy, scenario, scenario.summary(Trial(policy, rate_rps, repeat=False)))


def at_capacity(scenario: Scenario, name: str) -> Outcome:
    if name == "paceline":
        policy: Policy = Paceline()
        best = scenario.at_capacity(policy)
    else:
        policy, best = _tuned(scenario, name)
    summary = best or scenario.summary(Trial(policy, LIGHT_LOAD * scenario.limit_rps))
    return Outcome(name, policy, scenario, summary, best.rate_rps if best else 0.0)


def sized(scenario: Scenario, device: Profile, name: str, rate_rps: float) -> Outcome | None:
    """The fewest replicas of `device` that sustain the rate, or None if no number does."""
    one = replace(scenario, fleet=[device])
    policies: Sequence[Policy] = [Paceline()]
    if name != "paceline":
        policies = likely_peers(one, ALL_ROUTERS if name == "best-peer" else [name])
    if (found := fewest_replicas(one, rate_rps, policies)) is None:
        return None
    fleet = [device] * found.replicas
    return Outcome(name, found.policy, replace(scenario, fleet=fleet), found.summary)


def what_binds(outcome: Outcome, is_fewest: bool) -> Bound | None:
    """Past its capacity, with one replica less than the fewest, or at a rate that it fails."""
    scenario, rate_rps = outcome.scenario, outcome.summary.rate_rps
    trial = Trial(outcome.policy, rate_rps)
    if outcome.capacity_rps is not None:
        return bound_by(scenario, trial._replace(rate_rps=PAST_CAPACITY * rate_rps))
    if is_fewest and len(scenario.fleet) > 1:
        return bound_by(replace(scenario, fleet=scenario.fleet[1:]), trial)
    return None if outcome.summary.sustained else bound_by(scenario, trial._replace(repeat=False))


def across_rates(outcome: Outcome) -> list[RunSummary]:
    """Sustained loads from light to heavy, to past both the policy's capacity and the limit."""
    scenario = outcome.scenario
    rates = [share * outcome.capacity_rps for share in AROUND_CAPACITY if outcome.capacity_rps]
    above_rps = 1.05 * max(rates, default=0)
    rates += [rate for n in AROUND_LIMIT if (rate := n * scenario.limit_rps) > above_rps]
    points = []
    with closing(scenario.summaries(Trial(outcome.policy, rate) for rate in rates)) as summaries:
        for summary in summaries:
            points.append(summary)
            if summary.attainment < LEAST_PLOTTED and len(points) > 1:
                break
    return points


def _tuned(scenario: Scenario, name: str) -> tuple[Policy, RunSummary | None]:
    if name == "split":
        best = tune_split(scenario)
        assert best.winner is not None
        return best.winner, best.record
    search = PeerSearch(scenario)
    if name == "best-peer":
        search.tune()
    else:
        search.enter(likely_peers(scenario, [name]))
    assert search.winner is not None
    return search.winner, search.record
