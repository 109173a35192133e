"""Runs a policy on a workload, and finds the highest rate that it can keep up."""

import functools
import math
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from scheduler.simulation.cluster import Paceline
from scheduler.simulation.endless import EndlessRun
from scheduler.simulation.judging.limit import limit_rps
from scheduler.simulation.judging.scoring import Score
from scheduler.simulation.judging.summary import RunSummary
from scheduler.simulation.peers.routed import Routed
from scheduler.simulation.peers.split import Split
from scheduler.simulation.workload import EndlessJob, Profile, Workload, fastest
from scheduler.targets import DEFAULT_CLASS, Targets

Policy = Paceline | Routed | Split

# A rate counts only if it is kept up for this long. A shorter load may just fill the queues.
SUSTAINED_S = 120
# The most requests that repeating a trace may make. They take about 1 GB to simulate.
MOST_REPEATED_REQUESTS = 2_000_000
# A capacity is looked for between the steady-state limit and this share of it.
LEAST_OF_LIMIT = 1 / 64
TOLERANCE = 0.01
# Without a guess, a search starts this high, because a run that fails is cut short and costs less.
FIRST_OF_LIMIT = 0.85
FIRST_STRIDE = 1.08


class Trial(NamedTuple):
    """One run to make."""

    policy: Policy
    rate_rps: float
    repeat: bool = True
    """Repeats the trace until the load lasts `SUSTAINED_S`."""
    must_sustain: bool = False
    """Stops the run as soon as it cannot be sustained."""
    give_up_below: float = 0.0
    """Stops the run as soon as it cannot reach this attainment."""


Summaries = Generator[RunSummary, None, None]
Runner = Callable[["Scenario", Iterable[Trial]], Summaries]
"""Yields each trial's summary in order. It may work ahead, and its caller may stop early."""


def one_by_one(scenario: "Scenario", trials: Iterable[Trial]) -> Summaries:
    for trial in trials:
        yield RunSummary.of(scenario.score(trial), trial.rate_rps)


@dataclass(frozen=True)
class Scenario:
    """Requests, a fleet and latency targets: all that stays the same between policies."""

    workload: Workload
    fleet: Sequence[Profile]
    targets: Targets = field(default_factory=Targets)
    seed: int = 0
    mean_gap: bool = False
    """Judges a stream by its mean gap (TPOT)."""
    runner: Runner = one_by_one
    endless: EndlessJob | None = None
    """A job that runs beside the requests."""

    @property
    def gap_ms(self) -> float:
        """The tightest gap target among the requests."""
        return self._gap_targets_ms[0]

    @functools.cached_property
    def _gap_targets_ms(self) -> list[float]:
        curve, targets = fastest(self.fleet).step_time, self.targets
        names = {request.service_class for request in self.workload.requests}
        timely = [name for name in names if not targets.is_best_effort(name)]
        return sorted(targets.of(name).gap_for(curve) for name in timely or [DEFAULT_CLASS])

    @functools.cached_property
    def limit_rps(self) -> float:
        """With several classes, it allows every step the loosest gap, so none can beat it."""
        return limit_rps(self.workload, self.fleet, self._gap_targets_ms[-1])

    def run(self, policy: Policy, rate_rps: float) -> Score:
        """Replays the trace once, in this process."""
        return self.score(Trial(policy, rate_rps, repeat=False))

    def score(self, trial: Trial) -> Score:
        workload = self.workload.at_rate(trial.rate_rps)
        if trial.repeat:
            workload = workload.repeated(self._copies_to_sustain(trial.rate_rps))
        score = Score(
            workload,
            self.fleet,
            self.targets,
            mean_gap=self.mean_gap,
            give_up_below=trial.give_up_below,
            must_sustain=trial.must_sustain,
        )
        if self.endless:
            # The first quarter is left out, because the job begins by filling empty caches.
            span_ms = workload.duration_ms
            score.endless = EndlessRun(self.endless, span_ms / 4, span_ms - 1000)
        trial.policy.run(workload, self.fleet, self.targets, score, self.seed)
        return score

    def summaries(self, trials: Iterable[Trial]) -> Summaries:
        return self.runner(self, trials)

    def summary(self, trial: Trial) -> RunSummary:
        (summary,) = self.summaries([trial])
        return summary

    def sustains(self, policy: Policy, rate_rps: float) -> bool:
        if rate_rps > self.limit_rps:
            return False
        return self.summary(Trial(policy, rate_rps, must_sustain=True)).sustained

    def capacity_rps(
        self, policy: Policy, near_rps: float | None = None, tolerance: float = TOLERANCE
    ) -> float:
        """The highest rate that the policy sustains, or 0 if there is none."""
        best = self.at_capacity(policy, near_rps, tolerance)
        return best.rate_rps if best else 0.0

    def at_capacity(
        self,
        policy: Policy,
        near: float | RunSummary | None = None,
        tolerance: float = TOLERANCE,
    ) -> RunSummary | None:
        """A sustained run whose rate is the limit, or within `tolerance` of one that failed.

        `near` saves runs: it is a guess at the rate, or a run that the policy has sustained. The
        rates tried are rungs of one ladder down from the limit, so policies meet the same loads.
        """
        ladder = Ladder(self.limit_rps, tolerance)
        best = near if isinstance(near, RunSummary) else None
        near_rps = near.rate_rps if isinstance(near, RunSummary) else near
        rung = ladder.rung(near_rps or FIRST_OF_LIMIT * self.limit_rps)
        stride = 1 if near_rps else ladder.rungs_in(FIRST_STRIDE)
        # Rungs count downwards, so `failed` < `passed`. Each starts just off its end of the ladder.
        failed, passed = -1, ladder.lowest + 1
        if best:
            passed, rung, stride = rung, rung - 1, 2
        while passed - failed > 1:
            rung = min(max(rung, failed + 1), passed - 1)
            summary = self.summary(Trial(policy, ladder.rate_rps(rung), must_sustain=True))
            if summary.sustained:
                best, passed = summary, rung
            else:
                failed = rung
            if best and failed >= 0:
                rung = (failed + passed) // 2
            else:
                rung += -stride if best else stride
                stride = min(2 * stride, ladder.rungs_in(2))
        return best

    def _copies_to_sustain(self, rate_rps: float) -> int:
        requests = SUSTAINED_S * rate_rps
        if requests > max(MOST_REPEATED_REQUESTS, len(self.workload.requests)):
            raise ValueError(
                f"{SUSTAINED_S} s at {rate_rps:,.0f} requests/s is over {MOST_REPEATED_REQUESTS:,} "
                "requests. Simulate a part of the fleet and of the rate, and scale the result."
            )
        return math.ceil(requests / len(self.workload.requests))


class Ladder(NamedTuple):
    """Rates that are `tolerance` apart. Rung 0 is the steady-state limit, and 1 is just below."""

    limit_rps: float
    tolerance: float = TOLERANCE

    @property
    def lowest(self) -> int:
        return self.rungs_in(1 / LEAST_OF_LIMIT)

    def rate_rps(self, rung: int) -> float:
        return self.limit_rps / (1 + self.tolerance) ** rung

    def rung(self, rate_rps: float) -> int:
        return round(math.log(self.limit_rps / rate_rps, 1 + self.tolerance))

    def rungs_in(self, factor: float) -> int:
        return math.ceil(math.log(factor, 1 + self.tolerance))
