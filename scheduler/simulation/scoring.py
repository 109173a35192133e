"""A request's progress through a simulation, and whether it was served well."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from scheduler.simulation.cache import Holding
from scheduler.simulation.workload import Profile, Request, Workload, fastest
from scheduler.targets import Targets, is_stall, verdict


@dataclass(slots=True, eq=False)
class Job:
    id: str
    request: Request
    deadline_ms: float
    """The judge's. Policies work out their own, in `due_ms`."""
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
    ended: bool = False

    @property
    def tokens(self) -> int:
        return self.request.prompt_tokens + self.generated


class Score:
    """The judge of one run. Deadlines are those of the fleet's fastest device."""

    def __init__(
        self,
        workload: Workload,
        fleet: Sequence[Profile],
        targets: Targets,
        give_up_below: float = 0.0,
    ) -> None:
        step_time = fastest(fleet).step_time
        self.gap_ms = targets.gap_for(step_time)
        self.jobs = [
            Job(str(n), r, r.arrival_ms + targets.first_token_ms(step_time, r.prompt_tokens))
            for n, r in enumerate(workload.requests)
        ]
        self.open = len(self.jobs)
        self.spoilt = 0
        self.refused = 0
        self.preemptions = 0
        self._most_spoilt = (1 - give_up_below) * len(self.jobs) + 1e-9

    @property
    def decided(self) -> bool:
        """Every request has ended, or too many are bad for the rest to matter."""
        return not self.open or self.spoilt > self._most_spoilt

    @property
    def attainment(self) -> float:
        """The share of good requests. An unfinished one is bad."""
        return _good_share(self.jobs)

    def attainment_by_tenth(self) -> list[float]:
        """From the shortest prompts to the longest."""
        jobs = sorted(self.jobs, key=lambda job: job.request.prompt_tokens)
        tenths = (jobs[len(jobs) * n // 10 : len(jobs) * (n + 1) // 10] for n in range(10))
        return [_good_share(tenth) for tenth in tenths if tenth]

    def token(self, job: Job, now_ms: float) -> None:
        if job.generated:
            job.slow_gaps += now_ms - job.last_token_ms > self.gap_ms
            job.stalls += is_stall(now_ms - job.last_token_ms, self.gap_ms)
        else:
            job.first_token_ms = now_ms
            if now_ms > job.deadline_ms:
                self._spoil(job)
        job.generated += 1
        job.last_token_ms = now_ms

    def finish(self, job: Job) -> None:
        late, gaps = job.first_token_ms > job.deadline_ms, job.generated - 1
        if verdict(late=late, gaps=gaps, slow_gaps=job.slow_gaps, stalls=job.stalls) != "good":
            self._spoil(job)
        job.ended = True
        self.open -= 1

    def refuse(self, job: Job) -> None:
        self.refused += 1
        self._spoil(job)
        self.finish(job)

    def _spoil(self, job: Job) -> None:
        self.spoilt += not job.spoilt
        job.spoilt = True


def _good_share(jobs: Sequence[Job]) -> float:
    return sum(job.ended and not job.spoilt for job in jobs) / len(jobs)
