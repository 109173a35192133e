"""vLLM's real engines as the ranks of one replica, on modelled GPUs."""

from dataclasses import replace

import pytest

from benchmarks import pace
from benchmarks.harness.modelled_gpu.options import Speculation
from benchmarks.harness.modelled_tokens import answer
from benchmarks.harness.ranks import ModelledRanks
from scheduler.step_time import StepShape
from tests.actors.engine.harness import finish, prompt
from tests.scheduler.support import WIDE

pytestmark = pytest.mark.engine

THREE = replace(WIDE, ranks=3)


@pytest.fixture(params=[True, False], ids=["async", "sync"])
def replica(request):
    return ModelledRanks(THREE, gap_ms=50, asynchronous=request.param)


def test_a_prompt_on_a_rank_with_no_stream_keeps_the_gap_of_the_others(replica):
    replica.add("stream", prompt(0, 100), 200)
    for _ in range(5):
        replica.step()
    steps = replica.record_device_steps()
    replica.add("long", prompt(1, 20_000), 1)
    assert finish(replica)["long"] == answer(prompt(1, 20_000), 1)
    took_ms = [step.elapsed_ms for step in steps if step.chunks]
    assert sum(took_ms) / len(took_ms) > 42 and max(took_ms) <= 50


def test_idle_ranks_run_nothing_and_any_of_them_wakes_the_rest(replica):
    logs = [rank.record_device_steps() for rank in replica.ranks]
    for number in range(3):
        replica.add("lone", prompt(number, 50), 4)
        assert finish(replica)["lone"] == answer(prompt(number, 50), 4)
        for _ in range(10):
            replica.step()
        # Under asynchronous scheduling, one more step begins before the last token is known.
        assert [len(log) for log in logs] in ([4] * 3, [5] * 3)
        for log in logs:
            log.clear()


def test_every_rank_starts_with_the_curve_that_they_calibrated_together(replica):
    (learned,) = {rank.scheduler.pacer.timer.step_time for rank in replica.ranks}
    for shapes in [StepShape(600)], [StepShape(300, 2, 200)] * 3:
        assert learned.together_ms(shapes) == pytest.approx(THREE.step_ms(shapes), rel=0.1)


def test_the_informed_baseline_fills_each_step_of_the_ranks():
    (phase, _) = pace.measure(True, prompts=1, profile=THREE)
    assert all(46.6 < step_ms <= 46.74 for step_ms in phase.steps_ms[:-1])


def test_ranks_that_speculate_give_the_same_tokens_in_fewer_steps():
    replica = ModelledRanks(THREE, gap_ms=50, speculation=Speculation())
    steps, prompts = replica.record_device_steps(), {f"{n}": prompt(n, 900) for n in range(2)}
    for name, tokens in prompts.items():
        replica.add(name, tokens, 200)
    assert finish(replica) == {name: answer(tokens, 200) for name, tokens in prompts.items()}
    assert len(steps) < 120
