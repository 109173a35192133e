"""An endless job's requests during one run, and how fast they were served."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from scheduler.simulation.job import Job
from scheduler.simulation.workload import EndlessJob, Request
from scheduler.targets import FLEX_CLASS


class Progress(NamedTuple):
    at_ms: float
    prompt_tokens: int
    output_tokens: int


class EndlessRun:
    """Holds the job's open requests. Work that is repeated after a preemption counts once."""

    def __init__(self, job: EndlessJob, from_ms: float, until_ms: float) -> None:
        """The job's speed is measured between these two times."""
        self.job = job
        self.on_finish: Callable[[Job], None] = lambda _: None
        """Set by the policy, to send the next request."""
        self.output_tokens = 0
        """Kept up to date by the engines."""
        self._marks_ms = [until_ms, from_ms]
        self._samples: list[Progress] = []
        self._open: set[Job] = set()
        self._finished = 0
        self._numbers = itertools.count()

    def next_request(self, now_ms: float) -> Job:
        sizes = self.job.prompt_tokens, self.job.output_tokens
        request = Request(now_ms, *sizes, tenant="endless", service_class=FLEX_CLASS)
        job = Job(f"endless-{next(self._numbers)}", request, math.inf, best_effort=True)
        self._open.add(job)
        return job

    def finish(self, job: Job) -> bool:
        """Says whether the request was one of this job's."""
        if mine := job in self._open:
            self._open.remove(job)
            self._finished += 1
            self.on_finish(job)
        return mine

    def sample(self, now_ms: float) -> None:
        if self._marks_ms and now_ms >= self._marks_ms[-1]:
            self._marks_ms.pop()
            prompts = self._finished + sum(job.generated > 0 for job in self._open)
            output_tokens = prompts + self.output_tokens  # A prompt's last step gives a token.
            self._samples.append(Progress(now_ms, prompts * self.job.prompt_tokens, output_tokens))

    @property
    def rates(self) -> tuple[float, float]:
        """Prompt and output tokens a second, or zeros if the run was given up."""
        if self._marks_ms:
            return 0.0, 0.0
        (start_ms, *before), (end_ms, *after) = self._samples
        prompt, output = (
            1000 * (b - a) / (end_ms - start_ms) for a, b in zip(before, after, strict=True)
        )
        return prompt, output
