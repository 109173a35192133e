"""Judges whether a simulation served its requests well."""

import abc
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter, itemgetter

from scheduler.simulation.endless import EndlessRun
from scheduler.simulation.job import Job
from scheduler.simulation.workload import Profile, Workload, fastest
from scheduler.targets import DEFAULT_CLASS, Targets, is_stall, verdict

# A load is sustained if nothing is refused, and this share of its requests are good,
GOOD_SHARE = 0.99
# and also this share of the longest hundredth of its prompts, which are the cheapest to give up.
LONGEST_GOOD_SHARE = 0.9
# Gaps are counted in bins of a tenth of a millisecond.
GAP_BINS_PER_MS = 10


class Judge(abc.ABC):
    """Gives a policy its requests as they arrive, and is told what becomes of each."""

    lookahead_ms = math.inf
    """How far past `next_arrival_ms` a policy may trust it, if it has not heard of every end."""

    def __init__(self, gap_targets_ms: list[float]) -> None:
        self.gap_targets_ms = gap_targets_ms
        self.gap_ms = gap_targets_ms[0]
        """The tightest of them."""
        self.endless: EndlessRun | None = None
        self.on_finish: Callable[[Job], None] = lambda _: None
        self.refused = self.preemptions = 0
        self.decided = False
        self.gaps: defaultdict[int, int] = defaultdict(int)
        """How many gaps of all streams fell in each bin."""

    @property
    @abc.abstractmethod
    def next_arrival_ms(self) -> float: ...

    @abc.abstractmethod
    def arrive(self, now_ms: float) -> Job: ...

    @abc.abstractmethod
    def expire(self, now_ms: float) -> None:
        """Every replica must have run until `now_ms`."""

    @abc.abstractmethod
    def finish(self, job: Job) -> None: ...

    @abc.abstractmethod
    def refuse(self, job: Job, retry_at_ms: float | None = None) -> None: ...

    def token(self, job: Job, now_ms: float) -> None:
        if not job.generated:
            job.first_token_ms = now_ms
        elif not job.best_effort:
            gap_ms = now_ms - job.last_token_ms
            self.gaps[int(gap_ms * GAP_BINS_PER_MS)] += 1
            job.slow_gaps += gap_ms > job.gap_ms
            job.stalls += is_stall(gap_ms, job.gap_ms)
        job.generated += 1
        job.last_token_ms = now_ms


class Score(Judge):
    """The judge of a trace. Its deadlines come from the true curve of the fleet's fastest device.

    With `mean_gap`, a stream's mean gap (TPOT) has to meet the target, rather than 99% of its gaps.
    A run is `decided` when every request has ended. It is decided early once it cannot reach the
    attainment `give_up_below`, or with `must_sustain` once it cannot be sustained.

    Best-effort requests must end, but are not judged.
    """

    def __init__(
        self,
        workload: Workload,
        fleet: Sequence[Profile],
        targets: Targets,
        *,
        mean_gap: bool = False,
        give_up_below: float = 0.0,
        must_sustain: bool = False,
    ) -> None:
        curve = fastest(fleet).step_time

        @functools.cache
        def allowed_ms(service_class: str, prompt_tokens: int) -> tuple[float, float]:
            if targets.is_best_effort(service_class):
                return math.inf, math.inf
            own = targets.of(service_class)
            return own.first_token_ms(curve, prompt_tokens), own.gap_for(curve)

        self.jobs, known = [], set(targets.class_names)
        for n, request in enumerate(workload.requests):
            first_ms, gap_ms = allowed_ms(request.service_class, request.prompt_tokens)
            deadline_ms = request.arrival_ms + first_ms
            name = request.service_class if request.service_class in known else DEFAULT_CLASS
            self.jobs.append(Job(str(n), request, deadline_ms, gap_ms, gap_ms == math.inf, name))
        self.judged = [job for job in self.jobs if not job.best_effort]
        if not self.judged:
            raise ValueError("Every request is best-effort, so there is no target to plan for.")
        super().__init__(sorted({job.gap_ms for job in self.judged}))
        self.open = len(self.jobs)
        self.spoilt = self._arrived = 0
        self._arrivals = [(job.request.arrival_ms, job) for job in self.jobs]
        self._mean_gap = mean_gap
        self._give_up_below = give_up_below
        self._must_sustain = must_sustain
        self._latest_due_first = sorted(self.judged, key=attrgetter("deadline_ms"), reverse=True)
        self._longest_from = longest_from([job.request.prompt_tokens for job in self.judged])
        self.longest = [j for j in self.judged if j.request.prompt_tokens >= self._longest_from]
        """The longest hundredth of the prompts, and any that tie with the shortest of those."""
        self._longest_spoilt = 0

    @property
    def attainment(self) -> float:
        """The share of good requests. An unfinished one is bad."""
        return good_share(self.judged)

    @property
    def sustained(self) -> bool:
        return not self.open and self._may_be_sustained()

    @property
    def next_arrival_ms(self) -> float:
        more = self._arrived < len(self._arrivals)
        return self._arrivals[self._arrived][0] if more else math.inf

    def arrive(self, now_ms: float) -> Job:
        self._arrived += 1
        return self._arrivals[self._arrived - 1][1]

    def of_prefill(self, workload: Workload, fleet: Sequence[Profile], targets: Targets) -> "Score":
        """A judge of the same prompts, each of which ends at its first token."""
        prompts = [request._replace(output_tokens=1) for request in workload.requests]
        return Score(
            *(Workload(prompts, workload.span_tokens), fleet, targets),
            give_up_below=self._give_up_below,
            must_sustain=self._must_sustain,
        )

    def postpone(self, arrivals: Iterable[tuple[float, Job]]) -> None:
        """Only these jobs will reach the policy, at these times. Their deadlines stay."""
        self._arrivals = sorted(arrivals, key=itemgetter(0))

    def token(self, job: Job, now_ms: float) -> None:
        if not job.generated and now_ms > job.deadline_ms:
            self._spoil(job)
        super().token(job, now_ms)

    def expire(self, now_ms: float) -> None:
        """Counts the requests that are overdue, so that a failing run need not wait for them."""
        if self.endless:
            self.endless.sample(now_ms)
        pending = self._latest_due_first
        while pending and pending[-1].deadline_ms < now_ms:
            if not (job := pending.pop()).generated:
                self._spoil(job)

    def finish(self, job: Job) -> None:
        if self.endless and self.endless.finish(job):
            return
        if not is_good(job, self._mean_gap):
            self._spoil(job)
        job.ended = True
        self.on_finish(job)
        self.open -= 1
        self.decided |= not self.open

    def refuse(self, job: Job, retry_at_ms: float | None = None) -> None:
        self.refused += 1
        self._spoil(job)
        self.finish(job)

    def _spoil(self, job: Job) -> None:
        if not job.spoilt and not job.best_effort:
            job.spoilt = True
            self.spoilt += 1
            self._longest_spoilt += job.request.prompt_tokens >= self._longest_from
        self.decided |= 1 - self.spoilt / len(self.judged) < self._give_up_below - 1e-9
        self.decided |= self._must_sustain and not self._may_be_sustained()

    def _may_be_sustained(self) -> bool:
        return not self.refused and enough_are_good(
            len(self.judged), self.spoilt, len(self.longest), self._longest_spoilt
        )


def is_good(job: Job, mean_gap: bool) -> bool:
    late, gaps = job.first_token_ms > job.deadline_ms, job.generated - 1
    if mean_gap:
        return not late and job.last_token_ms - job.first_token_ms <= gaps * job.gap_ms
    return verdict(late=late, gaps=gaps, slow_gaps=job.slow_gaps, stalls=job.stalls) == "good"


def longest_from(prompt_lengths: Iterable[int]) -> int:
    """The length at which the longest hundredth of these prompts begins."""
    lengths = sorted(prompt_lengths)
    return lengths[-math.ceil(len(lengths) / 100)]


def enough_are_good(requests: int, bad: int, longest: int, longest_bad: int) -> bool:
    overall = requests - bad >= GOOD_SHARE * requests
    return overall and longest - longest_bad >= LONGEST_GOOD_SHARE * longest


def good_share(jobs: Sequence[Job]) -> float:
    return sum([job.ended and not job.spoilt for job in jobs]) / len(jobs)
