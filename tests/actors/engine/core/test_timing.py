import pytest
from vllm.v1.metrics.stats import SchedulerIterationDetails

from actors.engine.core.timing import MAX_UNTIMED_STEPS, StepClock
from scheduler.step_time import StepShape

pytestmark = pytest.mark.engine


def run(records_for, steps):
    """Step n has n prefill tokens, is scheduled one step ahead, and ends at 10 × (n + 1) ms."""
    seen = []
    clock = StepClock(lambda shape, ms: seen.append((shape.prefill_tokens, ms)), ask_device=True)
    clock.started(StepShape(0), 0)
    for step in range(steps):
        clock.started(StepShape(step + 1), 10 * step + 1)
        records = [SchedulerIterationDetails(n, 0, 0, 0, 0, 100.0 + n) for n in records_for(step)]
        clock.finished(records, 10 * (step + 1))
    return seen


def test_late_and_dropped_device_timings_find_their_own_steps():
    seen = run(lambda step: [step - 2] if step >= 2 and step != 4 else [], 30)
    assert seen == [(n, 100 + n) for n in range(28) if n != 2]


def test_with_no_device_timings_it_warns_and_times_the_outputs(caplog):
    assert run(lambda step: [], MAX_UNTIMED_STEPS + 5) == [
        (n, 10) for n in range(MAX_UNTIMED_STEPS + 5)
    ]
    assert "no step timings" in caplog.text
