"""A request's progress through a simulation, and whether it was served well."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from scheduler.simulation.cache import Holding
from scheduler.simulation.workload import Profile, Request, Workload, fastest
from scheduler.targets import Targets, is_stall, verdict

# A load is sustained if nothing is refused, and this share of its requests are good,
GOOD_SHARE = 0.99
# and also this share of the longest hundredth of its prompts, which are the cheapest to give up.
LONGEST_GOOD_SHARE = 0.9
# Gaps are counted in bins of a tenth of a millisecond.
GAP_BINS_PER_MS = 10


@dataclass(slots=True, eq=False)
class Job:
    """One request, and how far it has come."""

    id: str
    request: Request
    deadline_ms: float
    """When the judge wants its first token. Policies work out their own, in `due_ms`."""
    due_ms: float = 0.0
    generated: int = 0
    computed: int = 0
    """Tokens in the cache. While it waits, those that it is expected to find there."""
    holding: Holding = field(default_factory=Holding)
    first_token_ms: float = math.inf
    last_token_ms: float = 0.0
    slow_gaps: int = 0
    stalls: int = 0
    spoilt: bool = False
    """It has missed a target, and can no longer be good."""
    ended: bool = False

    @property
    def tokens(self) -> int:
        return self.request.prompt_tokens + self.generated


class Score:
    """The judge of one run. Its deadlines come from the true curve of the fleet's fastest device.

    With `mean_gap`, a stream's mean gap (TPOT) has to meet the target, rather than 99% of its gaps.
    A run is `decided` when every request has ended. It is decided early once it cannot reach the
    attainment `give_up_below`, or with `must_sustain` once it cannot be sustained.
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
        allowed_ms = functools.cache(functools.partial(targets.first_token_ms, curve))
        self.gap_ms = targets.gap_for(curve)
        self.jobs = [
            Job(str(n), request, request.arrival_ms + allowed_ms(request.prompt_tokens))
            for n, request in enumerate(workload.requests)
        ]
        self.open = len(self.jobs)
        self.spoilt = self.refused = self.preemptions = 0
        self.decided = False
        self.gaps: defaultdict[int, int] = defaultdict(int)
        """How many gaps of all streams fell in each bin."""
        self._mean_gap = mean_gap
        self._give_up_below = give_up_below
        self._must_sustain = must_sustain
        self._latest_due_first = sorted(self.jobs, key=attrgetter("deadline_ms"), reverse=True)
        self._longest_from = longest_from([request.prompt_tokens for request in workload.requests])
        self.longest = [j for j in self.jobs if j.request.prompt_tokens >= self._longest_from]
        """The longest hundredth of the prompts, and any that tie with the shortest of those."""
        self._longest_spoilt = 0

    @property
    def attainment(self) -> float:
        """The share of good requests. An unfinished one is bad."""
        return good_share(self.jobs)

    @property
    def sustained(self) -> bool:
        return not self.open and self._may_be_sustained()

    def token(self, job: Job, now_ms: float) -> None:
        if job.generated:
            gap_ms = now_ms - job.last_token_ms
            self.gaps[int(gap_ms * GAP_BINS_PER_MS)] += 1
            job.slow_gaps += gap_ms > self.gap_ms
            job.stalls += is_stall(gap_ms, self.gap_ms)
        else:
            job.first_token_ms = now_ms
            if now_ms > job.deadline_ms:
                self._spoil(job)
        job.generated += 1
        job.last_token_ms = now_ms

    def expire(self, now_ms: float) -> None:
        """Counts the requests that are overdue, so that a failing run need not wait for them.

        Every replica must have run until `now_ms`.
        """
        pending = self._latest_due_first
        while pending and pending[-1].deadline_ms < now_ms:
            if not (job := pending.pop()).generated:
                self._spoil(job)

    def finish(self, job: Job) -> None:
        late, gaps = job.first_token_ms > job.deadline_ms, job.generated - 1
        if self._mean_gap:
            bad = late or job.last_token_ms - job.first_token_ms > gaps * self.gap_ms
        else:
            bad = (
                verdict(late=late, gaps=gaps, slow_gaps=job.slow_gaps, stalls=job.stalls) != "good"
            )
        if bad:
            self._spoil(job)
        job.ended = True
        self.open -= 1
        self.decided |= not self.open

    def refuse(self, job: Job) -> None:
        self.refused += 1
        self._spoil(job)
        self.finish(job)

    def _spoil(self, job: Job) -> None:
        if not job.spoilt:
            job.spoilt = True
            self.spoilt += 1
            self._longest_spoilt += job.request.prompt_tokens >= self._longest_from
        self.decided |= 1 - self.spoilt / len(self.jobs) < self._give_up_below - 1e-9
        self.decided |= self._must_sustain and not self._may_be_sustained()

    def _may_be_sustained(self) -> bool:
        return not self.refused and enough_are_good(
            len(self.jobs), self.spoilt, len(self.longest), self._longest_spoilt
        )


def longest_from(prompt_lengths: Iterable[int]) -> int:
    """The length at which the longest hundredth of these prompts begins."""
    lengths = sorted(prompt_lengths)
    return lengths[-math.ceil(len(lengths) / 100)]


def enough_are_good(requests: int, bad: int, longest: int, longest_bad: int) -> bool:
    overall = requests - bad >= GOOD_SHARE * requests
    return overall and longest - longest_bad >= LONGEST_GOOD_SHARE * longest


def good_share(jobs: Sequence[Job]) -> float:
    return sum([job.ended and not job.spoilt for job in jobs]) / len(jobs)
