import random
import statistics
from types import SimpleNamespace

import pytest
from vllm.v1.core.sched.output import IterationDetails
from vllm.v1.worker import iteration_timing

from benchmarks.harness.engines import ModelledEngine
from benchmarks.harness.modelled_gpu import timeline
from tests.actors.engine.harness import finish, prompt

pytestmark = pytest.mark.engine


def test_timings_arrive_when_vllm_s_own_timer_would_give_them(monkeypatch):
    """Both get the same steps, from a host that is sometimes ahead of the device."""
    clock = SimpleNamespace(host_s=0.0, device_s=0.0)

    class CudaEvent:
        def __init__(self):
            self.at_s = clock.device_s = max(clock.device_s, clock.host_s)

        def query(self):
            return self.at_s <= clock.host_s

        def elapsed_time(self, end):
            return round(1000 * (end.at_s - self.at_s))

    monkeypatch.setattr(iteration_timing, "_record_event", CudaEvent)
    monkeypatch.setattr(timeline, "time", SimpleNamespace(monotonic=lambda: clock.host_s))
    ours, theirs = timeline.Timeline(instant=False), iteration_timing.IterationTimer()
    chance, counts = random.Random(0), set()
    for number in range(500):
        step_ms = chance.randint(1, 30)
        details = chance.choice([None, *[IterationDetails(num_prefill_tokens=number)] * 5])
        theirs.start(details)
        clock.device_s = max(clock.device_s, clock.host_s) + step_ms / 1000
        theirs.finish()
        ours.submit(step_ms, details)
        records = ours.take_records()
        assert records == theirs.take_ready()
        counts.add(len(records))
        clock.host_s += chance.uniform(0, 0.04)
    assert counts >= {0, 1, 2}


@pytest.mark.parametrize(("asynchronous", "late"), [(True, 2), (False, 1)])
def test_a_timing_comes_steps_late_and_the_last_wait_for_the_next_request(asynchronous, late):
    engine = ModelledEngine(asynchronous=asynchronous)
    steps, timings, update = engine.record_device_steps(), [], engine.scheduler.update_from_output

    def noting(step, output):
        if step.total_num_scheduled_tokens:
            timings.append([record.elapsed_ms for record in output.iteration_records])
        return update(step, output)

    engine.scheduler.update_from_output = noting
    for name in "ab":
        engine.add(name, prompt(name, 100), 10)
        finish(engine)
    true_ms = [step.elapsed_ms for step in steps]
    assert timings[late:10] == [[ms] for ms in true_ms[: 10 - late]]
    assert timings[10] == true_ms[10 - late : 10]


def test_noise_has_the_stated_size_and_follows_its_seed():
    def errors(seed):
        engine = ModelledEngine(noise=0.03, seed=seed, paced=False)
        steps = engine.record_device_steps()
        engine.add("a", prompt(0, 10), 500)
        finish(engine)
        return [step.elapsed_ms / engine.device.cost.step_ms(step.shape) - 1 for step in steps]

    first = errors(1)
    assert statistics.stdev(first) == pytest.approx(0.03, rel=0.1)
    assert errors(1) == first != errors(2)
