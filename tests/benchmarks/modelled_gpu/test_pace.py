"""The `pace` benchmark's method, on straight lines whose answers can be worked out by hand."""

from dataclasses import replace

import pytest

from benchmarks import pace
from benchmarks.harness.engines import ModelledEngine
from benchmarks.harness.modelled_gpu.options import Speculation
from cluster.planning.profiles import H100
from scheduler.step_time import StepTime

pytestmark = pytest.mark.engine

# A step takes 20 ms, and 0.05 ms more for each prefill token.
LINE = replace(H100, step_time=StepTime(20, 0.05, 0, 0, 0))


def phase_of(informed=True, **device):
    engine = ModelledEngine(paced=False, **{"profile": LINE} | device)
    if informed:
        pace.InformedPacer(engine)
    return pace.PaceLoad(engine).run_phase(streams=2, prompts=2)


def test_the_informed_pacer_fills_each_step_but_for_the_margin_that_noise_needs():
    phase = phase_of()
    # 50 ms over 1 + 2.33 × 3% is 46.74 ms, which holds 534 tokens. A prompt takes 23 such steps.
    assert phase.steps_ms == pytest.approx(2 * [*22 * [46.7], 20 + 0.05 * 252])
    assert pace.share_within_gap([phase]) == 1
    assert pace.prefill_tokens_per_s([phase]) == pytest.approx(12_000 / (23 * 0.020 + 0.6))
    assert phase.elapsed_ms == pytest.approx(8000, abs=20)


@pytest.mark.parametrize(
    "device",
    [{"layout": "mamba"}, {"layout": "gpt-oss"}, {"speculation": Speculation()}],
    ids=["mamba", "sliding", "speculative"],
)
def test_the_informed_pacer_keeps_the_gap_on_every_kind_of_device(device):
    assert 46 < max(phase_of(**device).steps_ms) <= 46.74


def test_an_engine_with_no_pacer_is_faster_and_fails_every_step():
    phase = phase_of(informed=False)
    assert pace.share_within_gap([phase]) == 0
    assert pace.prefill_tokens_per_s([phase]) == pytest.approx(12_000 / (2 * 0.020 + 0.6))


def test_a_pacer_that_leaves_prompts_waiting_is_charged_for_the_wait():
    engine = ModelledEngine(profile=LINE, gap_ms=pace.GAP_MS)
    plan, calls = engine.scheduler.pacer.plan, iter(range(10_000))
    engine.scheduler.pacer.plan = lambda *step: plan(*step) if next(calls) % 2 else []
    phase = pace.PaceLoad(engine).run_phase(streams=2, prompts=1)
    assert phase.prefill_ms == pytest.approx(sum(phase.steps_ms) + 20 * len(phase.steps_ms), abs=21)


def test_a_run_repeats_exactly_and_keeps_its_streams_going():
    first, second = (pace.measure(False, prompts=1, profile=LINE, noise=0.03) for _ in range(2))
    assert first == second
    few, many = (phase.streamed_tokens for phase in first)
    assert many / few == pytest.approx(48 / 2, rel=0.1)
