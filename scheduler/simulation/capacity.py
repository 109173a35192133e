"""Runs a policy on a workload, and finds the highest rate that it serves well."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from scheduler.simulation.cluster import Paceline
from scheduler.simulation.limit import limit_rps
from scheduler.simulation.peers.routed import Routed
from scheduler.simulation.scoring import Score
from scheduler.simulation.workload import Profile, Workload, fastest
from scheduler.targets import Targets

Policy = Paceline | Routed

GOOD_SHARE = 0.99
# A capacity is looked for between these multiples of the steady-state limit.
LEAST_OF_LIMIT = 1 / 64
MOST_OF_LIMIT = 8


@dataclass(frozen=True)
class Scenario:
    """Requests, a fleet and latency targets: all that stays the same between policies."""

    workload: Workload
    fleet: Sequence[Profile]
    targets: Targets = field(default_factory=Targets)
    seed: int = 0
    good_share: float = GOOD_SHARE
    on_run: Callable[[float, Score], None] | None = None
    """Given each run's rate and score before it starts, to show progress."""

    def run(self, policy: Policy, rate_rps: float, give_up_below: float = 0.0) -> Score:
        workload = self.workload.at_rate(rate_rps)
        score = Score(workload, self.fleet, self.targets, give_up_below)
        if self.on_run:
            self.on_run(rate_rps, score)
        policy.run(workload, self.fleet, self.targets, score, self.seed)
        return score

    def sustains(self, policy: Policy, rate_rps: float) -> bool:
        return self.run(policy, rate_rps, self.good_share).attainment >= self.good_share

    def capacity_rps(
        self, policy: Policy, near_rps: float | None = None, tolerance: float = 0.01
    ) -> float:
        """The highest rate at which enough requests are good, or 0 if there is none.

        `near_rps` is a guess, which saves runs.
        """
        rate_rps = near_rps or 0.8 * self.limit_rps
        stride = 1 + (2 * tolerance if near_rps else 0.08)
        good_rps, bad_rps = 0.0, math.inf
        while bad_rps > good_rps * (1 + tolerance):
            if self.sustains(policy, rate_rps):
                good_rps = rate_rps
            else:
                bad_rps = rate_rps
            if good_rps and bad_rps < math.inf:
                rate_rps = math.sqrt(good_rps * bad_rps)
            else:
                rate_rps = rate_rps * stride if good_rps else rate_rps / stride
                stride = min(stride**2, 2)
                if not LEAST_OF_LIMIT < rate_rps / self.limit_rps < MOST_OF_LIMIT:
                    break
        return good_rps

    @functools.cached_property
    def limit_rps(self) -> float:
        gap_ms = self.targets.gap_for(fastest(self.fleet).step_time)
        return limit_rps(self.workload, self.fleet, gap_ms)
