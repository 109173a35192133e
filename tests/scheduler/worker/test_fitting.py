import random

import pytest

from cluster.planning.profiles import H100
from scheduler.step_budget import headroom
from scheduler.step_time import StepShape, attention_pairs
from scheduler.worker.fitting import StepTimer
from tests.scheduler.support import CPU, DEVICES

each_device = pytest.mark.parametrize("device", DEVICES, ids=lambda device: device.name)


def run(timer, step_time, shapes, rng, slowdown=1.0, noise=0.03):
    total_ms = 0
    for shape in shapes:
        elapsed_ms = step_time.step_ms(shape) * slowdown * rng.gauss(1, noise)
        timer.observe(shape, elapsed_ms)
        total_ms += elapsed_ms
    return total_ms


def calibrated(device, rng):
    timer, total_ms = StepTimer(), 0
    for prompts, tokens, outputs in timer.calibration(device.chunk_size, 64):
        prefill = StepShape(prompts * tokens, pairs=prompts * attention_pairs(0, tokens))
        decodes = [StepShape(0, prompts, prompts * tokens)] * (outputs - 1)
        total_ms += run(timer, device.step_time, [prefill, *decodes], rng)
    return timer, total_ms


def traffic(device, rng, steps):
    most_tokens = device.step_time.tokens_within(4 * device.step_time.base_ms)
    for _ in range(steps):
        tokens, decodes = rng.choice([0, rng.randint(1, most_tokens)]), rng.randint(1, 32)
        pairs = attention_pairs(rng.randrange(device.kv_tokens // 8), tokens)
        yield StepShape(tokens, decodes, rng.randrange(device.kv_tokens // 2), pairs)


def worst_miss(timer, device, rng, slowdown=1.0):
    return max(
        abs(timer.step_time.step_ms(shape) / (slowdown * device.step_time.step_ms(shape)) - 1)
        for shape in traffic(device, rng, 100)
    )


@each_device
def test_tokens_within_is_the_longest_chunk_that_fits(device):
    for start, spare_ms in (0, 40), (3000, 100), (100_000, 35):
        tokens = device.step_time.tokens_within(spare_ms, start)
        assert device.step_time.chunk_ms(start, tokens) <= spare_ms
        assert device.step_time.chunk_ms(start, tokens + 1) > spare_ms


@each_device
def test_calibration_is_short_and_roughly_right(device):
    timer, total_ms = calibrated(device, random.Random(0))
    assert total_ms < 3000
    assert not timer.calibrating
    for shape in StepShape(0, 1, 100), StepShape(200, 4, 400, attention_pairs(0, 200)):
        expected_ms = device.step_time.step_ms(shape)
        assert timer.step_time.step_ms(shape) == pytest.approx(expected_ms, rel=0.15)


@each_device
def test_real_steps_sharpen_the_model_despite_stalls(device):
    rng = random.Random(1)
    timer, _ = calibrated(device, rng)
    for _ in range(20):
        run(timer, device.step_time, traffic(device, rng, 30), rng)
        run(timer, device.step_time, traffic(device, rng, 1), rng, slowdown=20)
    assert worst_miss(timer, device, rng) < 0.05
    assert timer.error < 0.06


def test_the_model_follows_a_device_that_slows_down():
    rng = random.Random(2)
    timer, _ = calibrated(H100, rng)
    run(timer, H100.step_time, traffic(H100, rng, 300), rng)
    run(timer, H100.step_time, traffic(H100, rng, 400), rng, slowdown=1.6)
    assert worst_miss(timer, H100, rng, slowdown=1.6) < 0.08


def test_a_long_spell_of_equally_full_steps_does_not_erase_what_their_contents_cost():
    rng, truth = random.Random(3), H100.step_time
    timer, _ = calibrated(H100, rng)
    for step in range(4000):
        start, decodes = step * 400 % 100_000, rng.randint(20, 40)
        tokens = truth.tokens_within(44 - truth.decode_step_ms(decodes, 200_000), start)
        run(
            timer, truth, [StepShape(tokens, decodes, 200_000, attention_pairs(start, tokens))], rng
        )
    assert timer.step_time.quiet_ms == pytest.approx(truth.quiet_ms, rel=0.15)
    assert timer.step_time.chunk_ms(0, 1000) == pytest.approx(truth.chunk_ms(0, 1000), rel=0.1)


def test_the_cost_of_encoding_is_learned():
    rng = random.Random(4)
    timer, _ = calibrated(CPU, rng)
    for _ in range(10):
        shape = StepShape(20, 1, 100, 200, rng.randint(50, 300))
        timer.observe(shape, CPU.step_time.step_ms(shape) + 6 * shape.encoder_tokens)
    assert timer.step_time.encoder_token_ms == pytest.approx(9, rel=0.1)


def test_a_noisier_device_gets_a_wider_margin():
    shares = []
    for noise in 0.01, 0.05:
        rng = random.Random(5)
        timer, _ = calibrated(H100, rng)
        run(timer, H100.step_time, traffic(H100, rng, 500), rng, noise=noise)
        shares.append(headroom(timer.error))
    assert 0.9 < shares[0] < 1
    assert shares[1] < 0.86


@pytest.mark.parametrize("elapsed_ms", [0, -1, float("nan"), float("inf")])
def test_an_impossible_timing_is_ignored(elapsed_ms):
    timer, _ = calibrated(H100, random.Random(6))
    before = timer.step_time, timer.error
    timer.observe(StepShape(5000, 1, 10), elapsed_ms)
    assert (timer.step_time, timer.error) == before
