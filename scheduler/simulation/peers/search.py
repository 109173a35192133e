"""Finds the best settings for a peer, so that Paceline is compared with a tuned baseline."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Generic, TypeVar

from scheduler.simulation.judging.capacity import Ladder, Policy, Scenario, Trial
from scheduler.simulation.judging.summary import RunSummary
from scheduler.simulation.peers.grids import FULL_GRID, neighbours, router_grid, short_grid
from scheduler.simulation.peers.routed import Routed
from scheduler.simulation.peers.stock import StockSettings
from scheduler.simulation.workload import fastest

Peer = TypeVar("Peer", bound=Policy)

# The likeliest winner comes first: the higher the record, the sooner each other peer fails.
ALL_ROUTERS = "lmetric", "token-load", "cache-aware", "two-choices"


def likely_peers(scenario: Scenario, routers: Iterable[str] = ALL_ROUTERS) -> list[Routed]:
    """These routers over the short grid."""
    grid = short_grid(scenario.fleet, scenario.gap_ms)
    variants = router_grid(routers, mixed_fleet=len(grid[0]) > 1)
    return [replace(variant, stock=stock) for variant in variants for stock in grid]


def best_at_rate(scenario: Scenario, router: str, rate_rps: float) -> tuple[Routed, RunSummary]:
    """The settings in the short grid that serve the most requests well in one replay."""
    runs: list[tuple[Routed, RunSummary]] = []
    record = 0.0
    for stock in short_grid(scenario.fleet, scenario.gap_ms):
        peer = Routed(router, stock, weighted=len(stock) > 1)
        summary = scenario.summary(Trial(peer, rate_rps, repeat=False, give_up_below=record))
        runs.append((peer, summary))
        if (record := max(record, summary.attainment)) == 1:
            break
    return max(runs, key=lambda run: run[1].attainment)


class Record(Generic[Peer]):
    """Holds the peer with the highest capacity among all that have been entered.

    An entrant gets one run, a rung above the record, and only one that sustains it is measured in
    full. Entrants are judged strictly in order, so the winner does not depend on the runner.
    """

    def __init__(
        self, scenario: Scenario, on_record: Callable[[Peer, float], None] | None = None
    ) -> None:
        self.winner: Peer | None = None
        """The first entrant, until one sustains some rate."""
        self.record: RunSummary | None = None
        """The winner's run at its capacity."""
        self._scenario = scenario
        self._on_record = on_record
        self._ladder = Ladder(scenario.limit_rps)
        self._merits: dict[str, tuple[int, float]] = {}
        """For each entrant, minus the rung that it failed at, and how far it came there."""

    @property
    def capacity_rps(self) -> float:
        return self.record.rate_rps if self.record else 0.0

    def enter(self, peers: Iterable[Peer], near_rps: float | None = None) -> Peer:
        """The best of these peers: a record holder, or else the one that came furthest."""
        entrants = {str(peer): peer for peer in peers}
        if self.winner is None:
            first = next(iter(entrants.values()))
            self._crown(first, self._scenario.at_capacity(first, near_rps))
        while self._bar >= 0 and (new := [p for n, p in entrants.items() if n not in self._merits]):
            self._try_until_a_record(new)
        return entrants[max(entrants, key=lambda name: self._merits.get(name, (-1 << 30, 0)))]

    @property
    def _bar(self) -> int:
        """The rung that the next entrant has to sustain. It is -1 once the record is the limit."""
        return self._ladder.rung(self.record.rate_rps) - 1 if self.record else self._ladder.lowest

    def _try_until_a_record(self, peers: Sequence[Peer]) -> None:
        scenario, bar = self._scenario, self._bar
        trials = (Trial(peer, self._ladder.rate_rps(bar), must_sustain=True) for peer in peers)
        with closing(scenario.summaries(trials)) as summaries:
            for peer, summary in zip(peers, summaries, strict=True):
                if summary.sustained:
                    break
                self._merits[str(peer)] = -bar, summary.attainment
            else:
                return
        # The lowest rung says little about a capacity, so a first record is searched for afresh.
        found = scenario.at_capacity(peer, summary if self.record else None)
        self._crown(peer, found or summary)

    def _crown(self, peer: Peer, record: RunSummary | None) -> None:
        self.winner, self.record = peer, record
        self._merits[str(peer)] = -self._bar, 1.0
        if self._on_record:
            self._on_record(peer, self.capacity_rps)


class PeerSearch(Record[Routed]):
    """Finds the best router, and the best of vLLM's flags behind it."""

    def enter(self, peers: Iterable[Routed], near_rps: float | None = None) -> Routed:
        shares_prefixes = any(request.prefix_keys for request in self._scenario.workload.requests)
        return super().enter(peers if shares_prefixes else map(_without_window, peers), near_rps)

    def climb(self, routers: Sequence[str] = ALL_ROUTERS) -> None:
        """Changes the winner's router or one flag at a time, until no change beats the record."""
        peer, ranks = None, {profile.name: profile.ranks for profile in self._scenario.fleet}
        while self.winner is not None and self.winner is not peer:
            peer = self.winner
            variants = router_grid(routers, mixed_fleet=len(peer.stock) > 1)
            changed = [
                replace(peer, stock={**peer.stock, name: other})
                for name in self._in_use(peer)
                for other in neighbours(peer.stock[name], ranks[name])
            ]
            self.enter(changed + [replace(variant, stock=peer.stock) for variant in variants])

    def sweep(
        self, routers: Sequence[str] = ALL_ROUTERS, grid: Sequence[StockSettings] = FULL_GRID
    ) -> None:
        """Enters every router with every setting. On a mixed fleet each device is tuned in turn."""
        start = short_grid(self._scenario.fleet, self._scenario.gap_ms)[0]
        start |= self.winner.stock if self.winner else {}
        for variant in router_grid(routers, mixed_fleet=len(start) > 1):
            peer = replace(variant, stock=start)
            for name in self._in_use(peer):
                peer = self.enter([replace(peer, stock={**peer.stock, name: s}) for s in grid])

    def tune(self, full: bool = True) -> None:
        """Enters ever more peers, and climbs after each lot. Only `full` uses the full grid."""
        self.enter(likely_peers(self._scenario, ALL_ROUTERS[:1]))
        self.climb()
        if full:
            self.enter(likely_peers(self._scenario))
            self.sweep()
            self.climb()

    def _in_use(self, peer: Routed) -> list[str]:
        """The kinds of device that a peer sends requests to, with the fastest last."""
        best = fastest(self._scenario.fleet).name
        return [*(name for name in peer.stock if name != best and not peer.fastest_only), best]


def _without_window(peer: Routed) -> Routed:
    """With no shared prefixes the admission window does nothing, which halves the grid."""
    stock = {n: replace(s, cache_aware_admission_window=0) for n, s in peer.stock.items()}
    return replace(peer, stock=stock)
