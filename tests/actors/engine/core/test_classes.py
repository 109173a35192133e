"""Service classes, best-effort work and shared prompts, under vLLM's real scheduler."""

import random
from collections import defaultdict

import pytest

from actors.common.messages import SPAN_TOKENS, Run
from benchmarks.harness.engines import ModelledEngine
from benchmarks.harness.modelled_gpu.presets import preset
from benchmarks.harness.modelled_tokens import answer
from scheduler.messages import Grant
from scheduler.targets import ServiceClass, Targets
from tests.actors.engine.harness import finish, prompt

pytestmark = pytest.mark.engine

both_schedulers = pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])


def add(engine, name, text, length, service_class="default", keys=()):
    terms = {"service_class": service_class, "best_effort": service_class == "flex"}
    engine.scheduler.expect(Run(name, b"", prefix_keys=keys, **terms), engine.scheduler.now_ms())
    engine.add(name, text, length)
    return {name: answer(text, length)}


def run(engine, steps, tokens):
    for _ in range(steps):
        for output in engine.step():
            tokens[output.request_id] += output.new_token_ids


def longest_step_ms(engine, steps):
    log = engine.record_device_steps()
    run(engine, steps, defaultdict(list))
    return max(step.elapsed_ms for step in log)


def test_a_step_is_as_long_as_the_tightest_class_in_it_allows():
    engine, targets = ModelledEngine(), Targets(30, classes={"agent": ServiceClass(120)})
    engine.scheduler.pacer.accept(Grant(1, 1, 8192, 1e6, 1e9, targets), engine.scheduler.now_ms())
    add(engine, "loose", prompt(0, 10), 2000, "agent")
    run(engine, 4, defaultdict(list))
    add(engine, "long", prompt(1, 100_000), 1, "agent")
    assert 90 < longest_step_ms(engine, 3) <= 120
    add(engine, "tight", prompt(2, 10), 8)
    assert longest_step_ms(engine, 6) <= 30
    assert longest_step_ms(engine, 8) > 90


@both_schedulers
def test_best_effort_work_yields_at_the_next_chunk_and_then_carries_on(asynchronous):
    engine, tokens, expected = ModelledEngine(asynchronous=asynchronous), defaultdict(list), {}
    for number in range(20):
        expected |= add(engine, f"job-{number}", prompt(number, 3000), 60, "flex")
    run(engine, 5, tokens)
    steps = engine.record_steps()
    expected |= add(engine, "chat", prompt(99, 30_000), 5)
    assert finish(engine, tokens) == expected
    assert [list(step.num_scheduled_tokens) for step in steps[:3]] == [["chat"]] * 3
    assert engine.scheduler.tally.best_effort_preemptions == 0


@both_schedulers
def test_best_effort_work_fills_a_stream_s_steps_only_as_far_as_its_gap(asynchronous):
    engine = ModelledEngine(asynchronous=asynchronous)
    add(engine, "chat", prompt(99, 10), 2000)
    run(engine, 4, defaultdict(list))
    for number in range(60):
        add(engine, f"job-{number}", prompt(number, 3000), 500, "flex")
    assert 40 < longest_step_ms(engine, 60) <= 50


@both_schedulers
@pytest.mark.parametrize("scarce", ["blocks", "slots"])
def test_best_effort_work_is_preempted_for_a_new_prompt_at_once(asynchronous, scarce):
    flags, kv_tokens = (["--max-num-seqs=4"], 40_000) if scarce == "slots" else ([], 4000)
    engine = ModelledEngine(*flags, asynchronous=asynchronous, kv_tokens=kv_tokens)
    tokens, expected = defaultdict(list), {}
    for number in range(8):
        expected |= add(engine, f"job-{number}", prompt(number, 700), 100, "flex")
    run(engine, 10, tokens)
    steps = engine.record_steps()
    expected |= add(engine, "chat", prompt(99, 2000), 5)
    assert finish(engine, tokens) == expected
    assert "chat" in steps[0].num_scheduled_tokens
    tally = engine.scheduler.tally
    assert (tally.best_effort_preemptions > 0, tally.preemptions) == (True, 0)


@pytest.mark.parametrize("device", ["dense", "sliding", "mamba", "speculative"])
def test_under_pressure_every_stream_is_exact_and_every_block_comes_back(device):
    options = {name: value for name, value in preset(device).items() if name != "profile"}
    engine = ModelledEngine(kv_tokens=24_000, chunk_size=512, **options)
    chance, tokens, expected = random.Random(device), defaultdict(list), {}
    for turn in range(150):
        text, length = prompt(turn, chance.randint(1, 3000)), chance.randint(1, 200)
        expected |= add(
            engine, f"r{turn}", text, length, chance.choice(["flex", "flex", "default"])
        )
        run(engine, chance.randrange(6), tokens)
    assert finish(engine, tokens) == expected
    report = engine.scheduler.report()
    assert engine.scheduler.tally.best_effort_preemptions
    assert (report.free_blocks, report.best_effort, report.classes) == (
        report.shape.total_blocks,
        None,
        {},
    )


@both_schedulers
def test_the_choices_of_one_prompt_are_prefilled_and_reported_once(asynchronous):
    engine, expected = ModelledEngine(asynchronous=asynchronous, chunk_size=1000), {}
    for number in range(8):
        keys = range(3000 // SPAN_TOKENS)
        expected |= add(engine, f"choice-{number}", prompt(1, 3000), 3, keys=keys)
    assert engine.scheduler.report().backlog_tokens < 3000 + 7 * SPAN_TOKENS
    assert finish(engine) == expected
    assert engine.scheduler.tally.prefill_tokens < 3000 + 7 * SPAN_TOKENS
