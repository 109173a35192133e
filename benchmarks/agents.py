"""Simulated turns a second on coding agents' sessions: Paceline against the best tuned peer."""

import functools
from dataclasses import replace

from benchmarks import agent_peers
from benchmarks.harness import agent_fleet
from benchmarks.harness.results import Case, Results
from cluster.planning.pool import SimulationPool
from scheduler.simulation.cluster import Paceline
from scheduler.simulation.judging.carrying import SessionRun, SessionScenario, most_carried
from scheduler.simulation.peers.routed import Routed
from scheduler.simulation.peers.session_search import SessionPeerSearch
from scheduler.targets import Targets

# A guess at a capacity is this good, so the search starts with small steps.
STRIDE = 1.05
ENDLESS_TOKENS = 10**10


def run() -> Results:
    scenario, winners = agent_fleet.scenario(), agent_peers.winners()
    with SimulationPool() as pool:
        near = winners["capacity-mean-gap"].near_sessions
        (each, mean), (_, unset) = pool.each(
            lambda told: _ours(scenario, pool, told, near), [scenario.targets, Targets()]
        )
        ours = {"capacity": each, "capacity-mean-gap": mean, "defaults": unset}
        theirs = dict(zip(ours, pool.each(lambda c: _peer(c, scenario, pool), ours), strict=True))
        tuned, clients = winners["capacity-mean-gap"].peer, 2 * mean.sessions
        peers = agent_peers.under_overload(tuned)
        overloaded, *others = pool.map(
            functools.partial(scenario.run, clients=clients), [Paceline(), *peers]
        )
        peer, best = max(zip(peers, others, strict=True), key=lambda each: each[1].turns_per_s)
        endless = _endless(scenario, pool, tuned, near)

    rates = {case: (ours[case].turns_per_s, theirs[case].turns_per_s) for case in ours}
    rates["overload"] = overloaded.turns_per_s, best.turns_per_s
    rates["overload-kept"] = overloaded.turns_per_s, mean.turns_per_s
    notes = []
    for case in ours:
        notes += [f"{case}", f"  ours: {_described(ours[case], case)}"]
        notes += [f"  baseline: {_described(theirs[case], case)}; {winners[case].peer}"]
    notes += ["overload", f"  ours: {_described(overloaded)}"]
    notes += [f"  baseline: {_described(best)}; {peer}"]
    gain = endless.turns_per_s / theirs["capacity-mean-gap"].turns_per_s
    notes.append(
        f"With one endless cache that loads in no time, that peer serves {endless.turns_per_s:.3g} "
        f"turns/s, {gain:.2f} times as many. Paceline reaches "
        f"{mean.turns_per_s / endless.turns_per_s:.0%} of that."
    )
    cases = {case: Case(*pair, "turns/s", "simulated", True) for case, pair in rates.items()}
    return Results(cases, notes)


def _ours(
    scenario: SessionScenario, pool: SimulationPool, told: Targets, near: int
) -> tuple[SessionRun, SessionRun]:
    """Its capacity under each rule. It is not told the rule, so the two searches share runs."""

    @functools.cache
    def run(clients: int) -> SessionRun:
        return pool.map(functools.partial(scenario.run, clients=clients, told=told), [Paceline()])[
            0
        ]

    each, mean = (most_carried(run, near, mean_gap, STRIDE) for mean_gap in (False, True))
    assert each is not None and mean is not None
    return each, mean


def _peer(case: str, scenario: SessionScenario, pool: SimulationPool) -> SessionRun:
    winner, search = agent_peers.winners()[case], agent_peers.search_for(case, scenario, pool)
    search.enter([winner.peer], winner.near_sessions)
    assert search.record is not None
    return search.record


def _endless(
    scenario: SessionScenario, pool: SimulationPool, tuned: Routed, near: int
) -> SessionRun:
    fleet = [replace(p, host_tokens=ENDLESS_TOKENS, load_token_ms=0.0) for p in scenario.fleet]
    endless = replace(scenario, fleet=fleet)
    search = SessionPeerSearch(endless, agent_peers.runs_of(endless, pool), mean_gap=True)
    search.enter([Routed("lmetric", tuned.stock, host_cache="shared")], near)
    assert search.record is not None
    return search.record


def _described(run: SessionRun, case: str = "") -> str:
    return (
        f"{run.sessions} sessions, {run.attainment(mean_gap=case != 'capacity'):.1%} good, "
        f"{run.hit_rate:.1%} of tokens cached, {run.refused} refused, "
        f"longest wait {run.longest_wait_ms / 1000:.0f} s"
    )
