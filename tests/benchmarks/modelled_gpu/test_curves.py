import pytest

from benchmarks.harness.engines import ModelledEngine
from benchmarks.harness.modelled_gpu.presets import preset
from benchmarks.harness.servers import slowed
from cluster.planning import checkpoint
from scheduler.simulation.curve import Surface, TabulatedCurve
from scheduler.simulation.workload import Profile
from scheduler.step_time import StepShape
from tests.actors.engine.harness import finish, prompt

pytestmark = pytest.mark.engine

NOTHING = Surface.of(lambda x, y: 0, [0, 1], [0, 1])
# A decode step takes 5 ms. A step with prefill takes 10 ms up to 200 tokens, and then rises.
KNEE = TabulatedCurve(
    decode=Surface.of(lambda decodes, context: 5, [1, 2], [1, 2]),
    tokens=Surface.of(lambda tokens, decodes: max(10, tokens / 20), [1, 200, 400], [0, 1]),
    prefix=NOTHING,
    context=NOTHING,
    chunk_size=2048,
)


@pytest.mark.parametrize("slowdown", [1, 3])
def test_steps_take_the_time_that_a_tabulated_curve_gives(slowdown):
    profile = slowed(Profile("knee", KNEE, total_blocks=1000, chunk_size=2048), slowdown)
    engine = ModelledEngine(profile=profile, paced=False)
    steps = engine.record_device_steps()
    for tokens in (50, 200, 1000):
        engine.add(str(tokens), prompt(tokens, tokens), 2)
        finish(engine)
    expected_ms = [slowdown * ms for ms in (10, 5, 10, 5, 50, 5)]
    assert [step.elapsed_ms for step in steps] == pytest.approx(expected_ms)


@pytest.mark.skipif(not checkpoint.installed(), reason="needs the `estimator` extra")
def test_a_preset_brings_its_model_s_curve_layout_and_cache_size():
    device = preset("mamba")
    engine, profile = ModelledEngine(paced=False, **device), device["profile"]
    shape = StepShape(512, 8, 8192, 512 * 256)
    assert engine.device.cost.step_ms(shape) == pytest.approx(profile.step_time.step_ms(shape))
    free_blocks = engine.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
    assert free_blocks == profile.kv_tokens // 784
