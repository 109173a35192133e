"""Runs a policy under a number of clients, and finds the most that it can carry."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from scheduler.simulation.judging.capacity import Policy
from scheduler.simulation.judging.closed_loop import JUDGED_MS, ClosedLoop
from scheduler.simulation.judging.scoring import is_good
from scheduler.simulation.judging.summary import Percentiles, gap_percentiles, percentiles
from scheduler.simulation.sessions import SessionWorkload
from scheduler.simulation.workload import Profile
from scheduler.targets import Targets

# A fleet carries its clients if this share of their turns are good. It is lower than for single
# requests, because a cache of any size loses some sessions that pause for long.
GOOD_TURN_SHARE = 0.95
TOLERANCE = 0.02
FIRST_STRIDE = 1.15
MOST_CLIENTS = 20_000


@dataclass(frozen=True)
class SessionRun:
    sessions: int
    """The clients, each of which has one session at a time."""
    turns: int
    turns_per_s: float
    good: float
    good_by_mean_gap: float
    hit_rate: float
    """The share of prompt tokens that were not computed."""
    host_hit_rate: float
    """The share that were loaded from a host cache."""
    ttft_ms: Percentiles
    gap_ms: Percentiles
    longest_wait_ms: float
    refused: int
    preemptions: int

    @classmethod
    def of(cls, loop: ClosedLoop) -> "SessionRun":
        jobs = loop.judged
        begun = [job for job in jobs if job.generated]
        tokens = sum(job.request.prompt_tokens for job in begun) or 1

        def good(mean_gap: bool) -> float:
            return sum(is_good(job, mean_gap) for job in jobs) / (len(jobs) or 1)

        return cls(
            sessions=loop.clients,
            turns=len(jobs),
            turns_per_s=loop.turns_per_s,
            good=good(mean_gap=False),
            good_by_mean_gap=good(mean_gap=True),
            hit_rate=sum(job.found_tokens for job in begun) / tokens,
            host_hit_rate=sum(job.loaded_tokens for job in begun) / tokens,
            ttft_ms=percentiles([job.first_token_ms - job.request.arrival_ms for job in begun]),
            gap_ms=gap_percentiles(loop),
            longest_wait_ms=loop.longest_wait_ms,
            refused=loop.refused,
            preemptions=loop.preemptions,
        )

    def attainment(self, mean_gap: bool) -> float:
        return self.good_by_mean_gap if mean_gap else self.good


@dataclass(frozen=True)
class SessionScenario:
    workload: SessionWorkload
    fleet: Sequence[Profile]
    targets: Targets = field(default_factory=Targets)
    seed: int = 0
    judged_ms: float = JUDGED_MS

    @property
    def cached_sessions(self) -> int:
        """How many contexts of the mean length the fleet's caches hold."""
        turns = self.workload.turns
        tokens = sum(p.ranks * (p.kv_tokens + p.host_tokens) for p in self.fleet)
        return max(round(tokens * len(turns) / sum(turn.prompt_tokens for turn in turns)), 1)

    def with_host_tokens(self, tokens: Callable[[Profile], float]) -> "SessionScenario":
        return replace(self, fleet=[replace(p, host_tokens=int(tokens(p))) for p in self.fleet])

    def run(self, policy: Policy, clients: int, told: Targets | None = None) -> SessionRun:
        """The policy is `told` the judge's targets, unless it is given others."""
        loop = self.closed_loop(clients)
        policy.run(self.workload, self.fleet, told or self.targets, loop, self.seed)
        return SessionRun.of(loop)

    def closed_loop(self, clients: int) -> ClosedLoop:
        return ClosedLoop(
            self.workload, clients, self.fleet, self.targets, self.seed, self.judged_ms
        )


def most_carried(
    run: Callable[[int], SessionRun],
    near: int,
    mean_gap: bool,
    stride: float = FIRST_STRIDE,
    tolerance: float = TOLERANCE,
) -> SessionRun | None:
    """A run that was carried, within `tolerance` of one that was not. None if one client is not."""
    run = functools.cache(run)
    carried, failed, clients = 0, MOST_CLIENTS + 1, min(near, MOST_CLIENTS)
    while failed > max(carried + 1, carried * (1 + tolerance)):
        if run(clients).attainment(mean_gap) >= GOOD_TURN_SHARE:
            carried = clients
        else:
            failed = clients
        if carried and failed <= MOST_CLIENTS:
            clients = (carried + failed) // 2
        else:
            clients = round(clients * stride if carried else clients / stride)
            clients, stride = min(max(clients, carried + 1), failed - 1), min(stride**2, 2)
    return run(carried) if carried else None
