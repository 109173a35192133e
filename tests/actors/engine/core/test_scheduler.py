"""The scheduling rules, as vLLM's real scheduler carries them out."""

import random
from collections import defaultdict
from dataclasses import astuple

import pytest

from actors.common.messages import Run
from benchmarks.harness.engines import ModelledEngine
from benchmarks.harness.modelled_tokens import answer
from cluster.planning.profiles import H100
from scheduler.messages import Grant, Placement
from scheduler.targets import Targets
from scheduler.worker.chunks import ChunkKind
from tests.actors.engine.harness import finish, give_encoder, image, prompt

pytestmark = pytest.mark.engine

both_schedulers = pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])


def grant(engine, tokens, sequence=1, epoch=1, lifetime_ms=1e9):
    given = Grant(epoch, sequence, tokens, 1e6, lifetime_ms, Targets())
    engine.scheduler.pacer.accept(given, engine.scheduler.now_ms())
    return given


def chunks_of(steps, name):
    return [step.num_scheduled_tokens[name] for step in steps if name in step.num_scheduled_tokens]


def start_stream(engine, max_tokens=2000):
    engine.add("stream", prompt(0, 10), max_tokens)
    for _ in range(4):
        engine.step()


@both_schedulers
def test_a_prompt_is_cut_to_its_grant_and_takes_blocks_only_as_it_goes(asynchronous):
    engine = ModelledEngine(asynchronous=asynchronous)
    start_stream(engine)
    grant(engine, 640)
    engine.scheduler.tally.clear()
    steps = engine.record_steps()
    engine.add("long", prompt(1, 3000), 1)
    engine.step()
    assert len(engine.scheduler.kv_cache_manager.get_block_ids("long")[0]) == 640 // 16
    assert finish(engine)["long"] == answer(prompt(1, 3000), 1)
    assert chunks_of(steps, "long") == [640, 640, 640, 640, 440]
    assert engine.scheduler.tally.chunks == {
        ChunkKind.FIRST: 1,
        ChunkKind.EXTEND: 3,
        ChunkKind.LAST: 1,
    }


@both_schedulers
def test_no_step_keeps_a_stream_waiting_past_the_gap_and_deep_chunks_shrink(asynchronous):
    engine = ModelledEngine(asynchronous=asynchronous)
    start_stream(engine)
    steps = engine.record_steps()
    engine.add("long", prompt(1, 60_000), 1)
    durations = []
    while "long" in engine.scheduler.requests:
        before = engine.device.elapsed_ms
        engine.step()
        durations.append(engine.device.elapsed_ms - before)
    chunks = chunks_of(steps, "long")
    assert 40 < max(durations) <= 50
    assert chunks[-2] < chunks[0] / 3


@both_schedulers
def test_a_short_prompt_overtakes_a_half_done_long_one(asynchronous):
    engine = ModelledEngine(asynchronous=asynchronous)
    engine.add("long", prompt(1, 60_000), 1)
    for _ in range(3):
        engine.step()
    steps = engine.record_steps()
    engine.add("short", prompt(2, 20), 1)
    assert list(finish(engine)) == ["short", "long"]
    assert steps[0].num_scheduled_tokens["short"] == 20


def test_priority_goes_before_deadline():
    engine = ModelledEngine(chunk_size=100)
    engine.add("batch", prompt(1, 100), 1, priority=5)
    engine.add("urgent", prompt(2, 300), 1, priority=-5)
    assert list(finish(engine)) == ["urgent", "batch"]


@both_schedulers
def test_two_prompts_of_60_percent_of_the_cache_both_finish(asynchronous):
    engine = ModelledEngine(asynchronous=asynchronous, kv_tokens=4000, chunk_size=128)
    for name in "ab":
        engine.add(name, prompt(name, 2400), 30)
    assert finish(engine) == {name: answer(prompt(name, 2400), 30) for name in "ab"}
    assert engine.scheduler.tally.preemptions == 0


@both_schedulers
def test_five_prompts_of_22_percent_run_with_no_preemption(asynchronous):
    engine = ModelledEngine(asynchronous=asynchronous, kv_tokens=4000, chunk_size=128)
    for name in "abcde":
        engine.add(name, prompt(name, 880), 60)
    assert finish(engine) == {name: answer(prompt(name, 880), 60) for name in "abcde"}
    assert engine.scheduler.tally.preemptions == 0


@both_schedulers
@pytest.mark.parametrize("seed", range(3))
def test_under_pressure_budgets_hold_all_end_and_every_block_comes_back(asynchronous, seed):
    engine = ModelledEngine(asynchronous=asynchronous, kv_tokens=4000, chunk_size=128)
    chance, steps = random.Random(seed), engine.record_steps()
    expected, tokens = {}, defaultdict(list)
    for turn in range(1500):
        if chance.random() < 0.04:
            text = prompt(chance.randrange(3), chance.choice([0, 200])) + prompt(
                turn + 9, chance.randint(1, 700)
            )
            length = chance.randint(1, 900)
            engine.add(f"r{turn}", text, length, priority=chance.randint(0, 2))
            expected[f"r{turn}"] = answer(text, length)
        granted = grant(engine, chance.randint(16, 200), sequence=turn)
        for output in engine.step():
            tokens[output.request_id] += output.new_token_ids
        for step in steps:
            assert not step.total_num_scheduled_tokens or (
                step.iteration_details.num_prefill_tokens <= min(granted.tokens, 128)
            )
        steps.clear()

    assert finish(engine, tokens) == expected
    report = engine.scheduler.report()
    assert engine.scheduler.tally.preemptions
    assert (report.running, report.reserved_blocks, report.backlog_blocks) == (0, 0, 0)
    assert report.free_blocks == report.shape.total_blocks == 250


def test_a_grant_from_an_older_admission_actor_is_ignored_and_any_grant_expires():
    engine = ModelledEngine()
    start_stream(engine)
    grant(engine, 100, epoch=2, lifetime_ms=25)
    grant(engine, 500, epoch=1, sequence=99)
    steps = engine.record_steps()
    engine.add("long", prompt(1, 5000), 1)
    finish(engine)
    chunks = chunks_of(steps, "long")
    assert chunks[:3] == [100, 100, 100]
    assert chunks[3] > 1000


def test_a_placement_brings_its_grant_and_deadline():
    engine = ModelledEngine()
    start_stream(engine)
    fresh = Grant(1, 1, 50, 1e6, 1e9, Targets())
    for name, due_in_ms in (("later", 9000), ("sooner", 3000)):
        placement = Placement(name, "gateway", "replica", fresh, due_in_ms, 100)
        engine.scheduler.expect(Run(name, b"", placement=placement), engine.scheduler.now_ms())
        engine.add(name, prompt(name, 100), 1)
    steps = engine.record_steps()
    assert list(finish(engine))[1:] == ["sooner", "later"]
    assert chunks_of(steps, "sooner") == [50, 50]
    assert engine.scheduler.report().received == ["later", "sooner"]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_calibration_finds_the_device_s_step_time(asynchronous):
    engine = ModelledEngine(asynchronous=asynchronous)
    learned, true = engine.scheduler.pacer.step_time, H100.step_time
    for tokens in (1, 500, 4000):
        assert learned.unloaded_prefill_ms(tokens) == pytest.approx(
            true.unloaded_prefill_ms(tokens), rel=0.05
        ), astuple(learned)


@both_schedulers
def test_calibration_leaves_nothing_behind(asynchronous):
    engine = ModelledEngine(asynchronous=asynchronous)
    assert not engine.scheduler.tally.prefill_tokens
    assert not len(engine.scheduler.kv_cache_manager.block_pool.cached_block_hash_to_block)


def test_an_image_is_encoded_only_when_a_chunk_reaches_it():
    engine = give_encoder(ModelledEngine(chunk_size=100), 1000)
    steps = engine.record_steps()
    engine.add("a", prompt(1, 800), 1, mm_features=[image("cat", 250, 400)])
    finish(engine)
    encoded = [bool(step.scheduled_encoder_inputs) for step in steps[:8]]
    assert encoded == [False, False, True, False, False, False, False, False]
    assert engine.scheduler.tally.encoder_tokens == 400


def test_a_prompt_that_waits_for_the_encoder_cache_does_not_starve_the_one_holding_it():
    engine = give_encoder(ModelledEngine(chunk_size=100), 500)
    engine.add("holder", prompt(1, 500), 1, mm_features=[image("cat", 0, 400)], priority=5)
    engine.step()
    engine.add("urgent", prompt(2, 500), 1, mm_features=[image("dog", 0, 400)])
    assert finish(engine).keys() == {"holder", "urgent"}


def test_reports_are_frequent_only_while_there_is_news():
    def reports_in(steps):
        count = 0
        for _ in range(steps):
            engine.step()
            if engine.scheduler.reporter.is_due(engine.scheduler.now_ms(), idle=False):
                engine.scheduler.report()
                count += 1
        return count

    engine = ModelledEngine()
    start_stream(engine)
    engine.scheduler.report()
    assert reports_in(100) == 3  # Steps of 7 ms.
    engine.add("long", prompt(1, 60_000), 1)
    assert reports_in(10) == 10
