"""When each step ends on the device, and when the host gets to hear how long it took."""

import itertools
import time
from collections import deque

from vllm.v1.core.sched.output import IterationDetails
from vllm.v1.metrics.stats import SchedulerIterationDetails


class Timeline:
    """Steps queue on the device as kernels do, so the host may run ahead of it.

    Timings follow vLLM's `v1/worker/iteration_timing.py`: a step's record leaves with the first
    output that is built after the step has ended, and outputs are built as steps are submitted.
    That is two steps late under asynchronous scheduling, and one step late under synchronous.
    The last records before the engine goes idle wait for its next step.
    """

    def __init__(self, instant: bool) -> None:
        self.instant = instant
        """Whether a step ends as soon as the host waits for it, rather than by the wall clock."""
        self._ends_s = 0.0
        self._awaited_s = 0.0
        self._indices = itertools.count()
        self._unreported: deque[tuple[float, SchedulerIterationDetails]] = deque()

    def submit(self, step_ms: float, details: IterationDetails | None) -> float:
        """Queues a step, and returns when it will end. Only a step with `details` is timed."""
        self._ends_s = max(self._ends_s, self._now_s()) + step_ms / 1000
        if details is not None:
            record = SchedulerIterationDetails(
                iteration_index=next(self._indices),
                num_ctx_requests=details.num_ctx_requests,
                num_ctx_tokens=details.num_ctx_tokens,
                num_generation_requests=details.num_generation_requests,
                num_generation_tokens=details.num_generation_tokens,
                elapsed_ms=step_ms,
                num_encoder_inputs=details.num_encoder_inputs,
                num_encoder_output_tokens=details.num_encoder_output_tokens,
                scheduled_workload=details.scheduled_workload,
            )
            self._unreported.append((self._ends_s, record))
        return self._ends_s

    def take_records(self) -> list[SchedulerIterationDetails]:
        """The timings of the steps that have ended since the last call."""
        records, now_s = [], self._now_s()
        while self._unreported and self._unreported[0][0] <= now_s:
            records.append(self._unreported.popleft()[1])
        return records

    def wait_until(self, ends_s: float) -> None:
        if self.instant:
            self._awaited_s = max(self._awaited_s, ends_s)
        elif (left_s := ends_s - time.monotonic()) > 0:
            time.sleep(left_s)

    def _now_s(self) -> float:
        return self._awaited_s if self.instant else time.monotonic()
