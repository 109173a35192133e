"""Finds the best settings for a peer, so that Paceline is compared with a tuned baseline."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from scheduler.simulation.capacity import LEAST_OF_LIMIT, MOST_OF_LIMIT, Scenario
from scheduler.simulation.peers.routed import Routed
from scheduler.simulation.peers.routers import ROUTERS
from scheduler.simulation.peers.stock import StockSettings
from scheduler.simulation.scoring import Score
from scheduler.simulation.workload import fastest

# Likely winners come first: the higher the bar, the sooner each other setting fails it.
BUDGETS = 768, 1280, 512, 1024, 1536, 384, 256, 2048, 4096, 8192
THRESHOLDS = 256, 0, 512, 128
WINDOWS = 0, 32
QUEUE_THRESHOLDS = 2048, 16384
TOLERANCE = 0.01


def _full_grid() -> Iterator[StockSettings]:
    for window in WINDOWS:
        for threshold in THRESHOLDS:
            for budget in BUDGETS:
                if threshold < budget:
                    yield StockSettings(budget, threshold, False, window)
                if 0 < threshold < budget:
                    yield StockSettings(budget, threshold, True, window)


FULL_GRID = tuple(_full_grid())
# For a quick comparison. It spans the settings that win on the public traces.
SHORT_GRID = tuple(
    StockSettings(budget, threshold, threshold > 0, 32)
    for budget, threshold in ((768, 256), (1280, 0), (512, 128), (1280, 256), (2048, 0), (256, 128))
)


def _router_grid(routers: Iterable[str]) -> Iterator[Routed]:
    for router in routers:
        yield Routed(router)
        if router == "token-load":
            yield from (Routed(router, queue_above_tokens=limit) for limit in QUEUE_THRESHOLDS)


def best_at_rate(scenario: Scenario, router: str, rate_rps: float) -> tuple[Routed, Score]:
    """The settings in the short grid that serve the most requests well at this rate."""
    names = [profile.name for profile in scenario.fleet]
    runs: list[tuple[Routed, Score]] = []
    record = 0.0
    for settings in SHORT_GRID:
        peer = Routed(router, dict.fromkeys(names, settings), weighted=len(set(names)) > 1)
        runs.append((peer, scenario.run(peer, rate_rps, give_up_below=record)))
        record = max(record, runs[-1][1].attainment)
        if record == 1:
            break
    return max(runs, key=lambda run: run[1].attainment)


def best_peer(
    scenario: Scenario, routers: Sequence[str] = (), grid: Sequence[StockSettings] = FULL_GRID
) -> tuple[Routed, float]:
    """The settings with the highest capacity among `routers`, or among all, and that capacity."""
    names = list(dict.fromkeys(profile.name for profile in scenario.fleet))
    fastest_name, mixed = fastest(scenario.fleet).name, len(names) > 1
    variants = list(_router_grid(routers or list(reversed(ROUTERS))))
    contest = _Contest(scenario)
    best_alone = [
        contest.enter(
            replace(variant, stock={fastest_name: settings}, fastest_only=mixed)
            for settings in grid
        )
        for variant in variants
    ]
    if not mixed:
        return contest.winner or best_alone[0], contest.capacity_rps

    # Every combination would be the grid squared, so each device is tuned in turn.
    for alone in best_alone:
        for weighted in True, False:
            stock = dict.fromkeys(names, alone.stock[fastest_name])
            peer = replace(alone, stock=stock, weighted=weighted, fastest_only=False)
            for name in sorted(names, key=lambda name: name == fastest_name):
                peer = contest.enter([replace(peer, stock={**peer.stock, name: s}) for s in grid])
    return contest.winner or best_alone[0], contest.capacity_rps


class _Contest:
    """A peer gets one run, just above the record. Only one that passes is measured in full."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._floor_rps = scenario.limit_rps * LEAST_OF_LIMIT
        self.winner: Routed | None = None
        self.capacity_rps = 0.0

    def enter(self, peers: Iterable[Routed]) -> Routed:
        """The best of these peers: a record holder, or else the one that lasted longest."""
        return max(peers, key=self._merit)

    def _merit(self, peer: Routed) -> tuple[float, float]:
        scenario = self._scenario
        bar_rps = max(self.capacity_rps * (1 + TOLERANCE), self._floor_rps)
        if bar_rps > scenario.limit_rps * MOST_OF_LIMIT / 2:
            # The trace is too short to load the fleet, and any peer would pass.
            return 0.0, 0.0
        score = scenario.run(peer, bar_rps, scenario.good_share)
        if score.attainment < scenario.good_share:
            return bar_rps, score.attainment
        self.winner = peer
        near_rps = bar_rps if self.capacity_rps else None
        self.capacity_rps = max(scenario.capacity_rps(peer, near_rps, TOLERANCE), bar_rps)
        return self.capacity_rps * (1 + TOLERANCE), math.inf
