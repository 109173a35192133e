"""Finds the best peer for sessions: its router, its kind of host cache and vLLM's flags."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from scheduler.simulation.judging.carrying import (
    GOOD_TURN_SHARE,
    TOLERANCE,
    SessionRun,
    SessionScenario,
    most_carried,
)
from scheduler.simulation.peers.grids import neighbours, router_grid, short_grid
from scheduler.simulation.peers.routed import HostKind, Routed

SESSION_ROUTERS = "sticky", "lmetric", "token-load"
HOST_KINDS: Sequence[HostKind] = "lazy", "shared", "default"

Runs = Callable[[Sequence[Routed], int], list[SessionRun]]
"""Runs each of these peers with this many clients."""


class SessionPeerSearch:
    """Holds the peer that serves the most turns, among all that have been entered."""

    def __init__(self, scenario: SessionScenario, runs: Runs, mean_gap: bool) -> None:
        self.winner: Routed | None = None
        self.record: SessionRun | None = None
        """The winner's run at its capacity, if it has one."""
        self._scenario = scenario
        self._runs = runs
        self._mean_gap = mean_gap
        self._tried: set[tuple[str, int]] = set()

    def enter(self, peers: Iterable[Routed], near: int | None = None) -> bool:
        """Each gets one run just above the record, and the best of them is measured in full.

        Says whether that one is the new winner.
        """
        bar = near or self._scenario.cached_sessions // 2 + 1
        if self.record:
            bar = math.ceil(self.record.sessions * (1 + TOLERANCE))
        peers = list({str(p): p for p in peers if (str(p), bar) not in self._tried}.values())
        if not peers:
            return False
        self._tried.update((str(peer), bar) for peer in peers)
        runs = zip(peers, self._runs(peers, bar), strict=True)
        peer, first = max(runs, key=lambda each: each[1].attainment(self._mean_gap))
        if self.record and first.attainment(self._mean_gap) < GOOD_TURN_SHARE:
            return False
        found = most_carried(functools.partial(self._run, peer, first), bar, self._mean_gap)
        if better := self.winner is None or _rate(found) > _rate(self.record):
            self.winner, self.record = peer, found
        return better

    def tune(
        self,
        routers: Sequence[str] = SESSION_ROUTERS,
        hosts: Sequence[HostKind] = HOST_KINDS,
        climb: bool = True,
    ) -> None:
        """Changes the routers and host caches, and then the flags, until nothing gains."""
        fleet, targets = self._scenario.fleet, self._scenario.targets
        gap_ms = min(targets.gap_for(profile.step_time) for profile in fleet)
        grid = short_grid(fleet, gap_ms)
        hosts = hosts if any(profile.host_tokens for profile in fleet) else ["default"]
        if self.winner is None:
            self.enter(Routed(routers[0], stock, host_cache=hosts[0]) for stock in grid)
        gained = True
        while gained and self.winner:
            variants = itertools.product(router_grid(routers, len(grid[0]) > 1), hosts)
            stock = self.winner.stock
            gained = self.enter(replace(v, stock=stock, host_cache=host) for v, host in variants)
            if not climb:
                return
            peer = self.winner
            changed = [{**stock, name: n} for name in stock for n in neighbours(stock[name])]
            gained |= self.enter(replace(peer, stock=stock) for stock in (*grid, *changed))

    def _run(self, peer: Routed, first: SessionRun, clients: int) -> SessionRun:
        return first if clients == first.sessions else self._runs([peer], clients)[0]


def _rate(run: SessionRun | None) -> float:
    return run.turns_per_s if run else 0.0
