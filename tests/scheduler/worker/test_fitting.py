import random
from dataclasses import dataclass, replace

import pytest

from cluster.planning.profiles import H100
from scheduler.step_budget import headroom
from scheduler.step_time import StepShape, attention_pairs
from scheduler.targets import Targets
from scheduler.worker.calibration import rounds
from scheduler.worker.chunks import Decodes, Prefill, step_shape
from scheduler.worker.fitting import StepTimer
from scheduler.worker.kv_space import Room
from scheduler.worker.pacer import Pacer
from tests.scheduler.support import CPU, DEVICES, admission_over, placed, report, ticket

each_device = pytest.mark.parametrize("device", DEVICES, ids=lambda device: device.name)


def run(timer, step_time, shapes, rng, slowdown=1.0, noise=0.03):
    total_ms = 0
    for shape in shapes:
        elapsed_ms = step_time.step_ms(shape) * slowdown * rng.gauss(1, noise)
        timer.observe(shape, elapsed_ms)
        total_ms += elapsed_ms
    return total_ms


def calibrated(device, rng):
    """Each step's time reaches the timer two steps late, as a GPU's does."""
    timer, total_ms, untimed = StepTimer(Targets()), 0, []
    for round_ in rounds(timer, device.chunk_size, device.kv_tokens, device.max_sequences):
        untimed += round_.steps()
        total_ms += run(timer, device.step_time, untimed[:-2], rng)
        del untimed[:-2]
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


@each_device
def test_a_device_whose_speed_swings_while_it_decodes_keeps_its_prefill_times(device):
    rng, chunk = random.Random(0), StepShape(128, 1, 100, attention_pairs(0, 128))
    timer, _ = calibrated(device, rng)
    for slowdown in (2, 1) * 100:
        run(timer, device.step_time, [StepShape(0, 1, 100)] * rng.randint(1, 12), rng, slowdown)
    assert 0.4 < timer.step_time.step_ms(chunk) / device.step_time.step_ms(chunk) < 2.5


def test_a_step_whose_fixed_cost_fills_the_gap_still_prices_tokens_by_larger_chunks():
    """A kernel for one or two tokens is much faster than that for three."""
    curve = Curve(lambda n: 12 + 0.5 * n + 45 * (n > 2))
    rng, pacer = random.Random(13), Pacer(Targets(gap_ms=50), CPU.chunk_size, CPU.block_size)
    pacer.timer = calibrated(replace(CPU, step_time=curve), rng)[0]
    pacer.timer.targets = Targets(gap_ms=50)
    run(pacer.timer, curve, [StepShape(n, 1, 100) for n in (1, 3, 7, 15, 31)] * 12, rng)
    pacer.timer.fit()
    assert pacer.step_time.chunk_ms(0, 1000) < 2 * curve.step_ms(StepShape(1000))
    short = Prefill("short", 20, 0, 1, due_ms=500)
    assert pacer.plan(Decodes(1, 100), Room(10**6, 10, 10**6), [short], 0)[0].tokens >= 10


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


@dataclass(frozen=True)
class Curve:
    """A made-up device whose time is far from straight in a step's tokens."""

    of_tokens: object

    def step_ms(self, shape):
        attention_ms = 4e-5 * shape.context_tokens + 2e-6 * shape.pairs
        return self.of_tokens(shape.prefill_tokens + shape.decodes) + attention_ms


FLAT_THEN_STEEP = replace(H100, name="flat", step_time=Curve(lambda n: max(12, 0.06 * n)))
CONCAVE = replace(H100, name="concave", step_time=Curve(lambda n: 22 - 18 * 0.94**n + 0.015 * n))
each_curve = pytest.mark.parametrize("device", [FLAT_THEN_STEEP, CONCAVE], ids=lambda d: d.name)


@each_curve
def test_tokens_on_curve_is_the_longest_chunk_that_fits(device):
    rng = random.Random(7)
    learned = calibrated(device, rng)[0].step_time
    for _ in range(500):
        decodes, start = int(2 ** rng.uniform(0, 10)) - 1, rng.choice([0, 5000, 100_000])
        limit_ms = rng.uniform(5, 700)
        spare_ms = limit_ms - learned.beside_prefill_ms(decodes, 0)
        tokens = learned.tokens_on_curve(spare_ms, start, decodes)
        fits, more = (
            StepShape(n, decodes, 0, attention_pairs(start, n)) for n in (tokens, tokens + 1)
        )
        assert tokens == 0 or learned.step_ms(fits) <= limit_ms + 1e-6
        assert learned.step_ms(more) > limit_ms - 1e-6


@each_curve
@pytest.mark.parametrize("streams", [2, 200])
def test_the_first_long_prompt_after_calibration_fills_the_gap_and_keeps_it(device, streams):
    rng, pacer = random.Random(8), Pacer(Targets(), device.chunk_size, device.block_size)
    pacer.timer = calibrated(device, rng)[0]
    decodes, prompt = Decodes(streams, 500 * streams), Prefill("long", 30_000, 0, 1, due_ms=1e9)
    steps_ms = []
    while prompt.remaining_tokens:
        chunks = pacer.plan(decodes, Room(10**6, 10, 10**6), [prompt], 0)
        prompt.computed_tokens += chunks[0].tokens
        prompt.started = True
        steps_ms.append(device.step_time.step_ms(step_shape(decodes, chunks)))
    assert min(steps_ms[:-1]) > 36 and max(steps_ms) <= 50


def test_on_a_concave_curve_admission_sees_the_real_room_for_streams_and_the_gap_stays_put():
    rng = random.Random(9)
    timer, _ = calibrated(CONCAVE, rng)
    run(
        timer,
        CONCAVE.step_time,
        [StepShape(0, 300, 30_000), StepShape(900, 300, 30_000)] * 900,
        rng,
    )
    assert Targets().gap_for(timer.step_time) == 50

    def takes_one_more(streams):
        load = {"running": streams, "decodes": streams, "context_tokens": 100 * streams}
        admission = admission_over(a=report(step_time=timer.step_time, **load))
        admission.submit(ticket(1, 10), 0)
        return bool(placed(admission.decide(0)))

    # 947 such streams take 40 ms, which is the 80% of the gap that decodes may fill.
    assert takes_one_more(800) and not takes_one_more(1020)


def test_the_margin_follows_the_prefill_steps_however_many_exact_decode_steps_there_are():
    rng = random.Random(10)
    timer, _ = calibrated(H100, rng)
    for _ in range(150):
        run(timer, H100.step_time, [StepShape(0, 8, 800)] * 20, rng, noise=0)
        run(timer, H100.step_time, [StepShape(1700, 8, 800, 1.5e6)], rng, noise=0.06)
    assert timer.error == pytest.approx(0.06, rel=0.25)


def test_a_slow_device_ramps_up_to_chunks_that_calibration_had_no_time_for():
    rng, pacer = random.Random(11), Pacer(Targets(gap_ms=5000), CPU.chunk_size, CPU.block_size)
    pacer.timer = calibrated(CPU, rng)[0]
    pacer.timer.targets = Targets(gap_ms=5000)
    decodes, prompt, sizes = Decodes(1, 100), Prefill("long", 9000, 0, 1, due_ms=1e9), []
    for _ in range(6):
        chunks = pacer.plan(decodes, Room(10**6, 10, 10**6), [prompt], 0)
        run(pacer.timer, CPU.step_time, [step_shape(decodes, chunks)], rng)
        sizes.append(chunks[0].tokens)
    assert sizes[0] < 150 and sizes[1] == 2 * sizes[0] and sizes[-1] > 1000


def test_streams_that_cost_far_more_than_prefill_tokens_are_priced_beside_a_chunk():
    device = replace(H100, step_time=replace(H100.step_time, decode_ms=0.4))
    learned, shape = calibrated(device, random.Random(12))[0].step_time, StepShape(200, 70, 7000)
    assert learned.step_ms(shape) == pytest.approx(device.step_time.step_ms(shape), rel=0.08)
