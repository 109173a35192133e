"""Pairs each step with the time that it took on the device."""

import logging
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence

from vllm.v1.metrics.stats import SchedulerIterationDetails

from scheduler.step_time import StepShape

logger = logging.getLogger(__name__)

# A GPU's timings arrive two steps late. After this many steps with none, stop expecting them.
MAX_UNTIMED_STEPS = 8


class StepClock:
    """Calls `observe` with each step's shape and its duration in milliseconds.

    Under async scheduling the host runs ahead of the device, so `ask_device` takes durations from
    the device's own timings. Otherwise a duration is the time from one output to the next.
    """

    def __init__(self, observe: Callable[[StepShape, float], None], ask_device: bool) -> None:
        self.ask_device = ask_device
        self._observe = observe
        self._in_flight: deque[tuple[int, StepShape, float]] = deque()
        self._untimed: OrderedDict[int, tuple[StepShape, float]] = OrderedDict()
        self._steps = 0
        self._last_output_ms = 0.0

    def started(self, shape: StepShape, now_ms: float) -> None:
        # Relies on the worker numbering, from 0, its dummy batches and the steps that carry
        # `iteration_details`.
        self._in_flight.append((self._steps, shape, now_ms))
        self._steps += 1

    def sat_out(self, records: Sequence[SchedulerIterationDetails]) -> None:
        """The device has run a dummy batch, and may have given the timings of earlier steps."""
        self._steps += 1
        self._take(records)

    def finished(self, records: Sequence[SchedulerIterationDetails], now_ms: float) -> None:
        step, shape, started_ms = self._in_flight.popleft()
        interval_ms = now_ms - max(started_ms, self._last_output_ms)
        self._last_output_ms = now_ms
        if not self.ask_device:
            self._observe(shape, interval_ms)
            return

        self._untimed[step] = shape, interval_ms
        self._take(records)
        if len(self._untimed) > MAX_UNTIMED_STEPS:
            logger.warning("vLLM gives no step timings; using the interval between outputs.")
            self.ask_device = False
            while self._untimed:
                self._observe(*self._untimed.popitem(last=False)[1])

    def _take(self, records: Sequence[SchedulerIterationDetails]) -> None:
        for record in records:
            if record.elapsed_ms is not None and record.iteration_index in self._untimed:
                self._observe(self._untimed[record.iteration_index][0], record.elapsed_ms)
                while self._untimed.popitem(last=False)[0] < record.iteration_index:
                    pass
