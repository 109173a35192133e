"""Budgets, KV accounting and prefix keys on hybrid caches, against vLLM's real block pool."""

import random
from collections import defaultdict

import pytest
from vllm import SamplingParams
from vllm.v1.core.single_type_kv_cache_manager import CircularBufferManager

from actors.common.messages import SPAN_TOKENS, Reported, Run, decode, encode
from actors.engine.frontend.prefix_keys import prefix_keys
from benchmarks.harness.engines import ModelledEngine
from benchmarks.harness.modelled_gpu import kv_cache
from benchmarks.harness.modelled_gpu.options import Speculation
from benchmarks.harness.modelled_tokens import answer
from scheduler.messages import Grant, Placement, Reason, Ticket
from scheduler.targets import Targets
from tests.actors.engine.harness import finish, prompt
from tests.scheduler.support import admission_over

pytestmark = pytest.mark.engine

DEVICES = {
    "gemma": {"layout": "gemma"},
    "gpt-oss": {"layout": "gpt-oss"},
    "gpt-oss-drafts": {"layout": "gpt-oss", "speculation": Speculation()},
    "mamba": {"layout": "mamba"},
    "mamba-checkpoints": {"layout": "mamba-checkpoints"},
    "mamba-drafts": {"layout": "mamba", "speculation": Speculation()},
}
each_device = pytest.mark.parametrize("device", DEVICES)


def small_engine(device, kv_tokens=60_000, flags=(), **options):
    flags = "--max-num-seqs", "16", *flags
    return ModelledEngine(
        *flags, kv_tokens=kv_tokens, chunk_size=1024, **DEVICES[device], **options
    )


def used_blocks(engine):
    pool = engine.scheduler.kv_cache_manager.block_pool
    return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()


def request_for(engine, text):
    return engine.request("probe", text, SamplingParams())


def real_hit(engine, text):
    return engine.scheduler.kv_cache_manager.get_computed_blocks(request_for(engine, text))[1]


def ticket_for(engine, text, max_tokens=1):
    keys = prefix_keys(request_for(engine, text))
    return Ticket("t", "gateway", len(text), max_tokens, prefix_keys=keys, model="modelled")


def send(engine, name, text, max_tokens):
    keys = ticket_for(engine, text).prefix_keys
    engine.scheduler.expect(Run(name, b"", prefix_keys=keys), engine.scheduler.now_ms())
    engine.add(name, text, max_tokens)


def limit_chunks(engine, tokens, sequence=1):
    grant = Grant(1, sequence, tokens, 1e6, 1e9, Targets())
    engine.scheduler.pacer.accept(grant, engine.scheduler.now_ms())


def report_over_the_wire(engine):
    return decode(encode([Reported(engine.scheduler.report())]))[0].report


def test_a_plain_cache_reports_no_layout():
    assert ModelledEngine(kv_tokens=4000, chunk_size=128).scheduler.report().shape.kv_layout is None


@pytest.mark.parametrize(("layout", "block"), [("mamba", 784), ("mamba-fp8", 1568)])
def test_mamba_steps_keep_a_gap_too_short_for_a_block_and_the_prefix_is_still_cached(layout, block):
    engine = ModelledEngine(layout=layout, gap_ms=20)
    engine.add("stream", prompt(0, 10), 200)
    for _ in range(4):
        engine.step()
    steps, text = engine.record_device_steps(), prompt(1, 8000)
    engine.add("long", text, 3)
    assert finish(engine)["long"] == answer(text, 3)
    chunks = [step.chunks["long"] for step in steps if "long" in step.chunks]
    assert max(step.elapsed_ms for step in steps) <= 20
    assert max(chunks) < block
    assert min(chunks[:-1]) >= max(chunks) / 2, "no step is spent on a scrap at a block's edge"
    assert real_hit(engine, text) == 8000 // block * block


@pytest.mark.parametrize("device", ["mamba", "mamba-checkpoints"])
def test_vllm_cuts_no_chunk_that_was_planned_for_mamba(device):
    engine, chance = small_engine(device, kv_tokens=400_000), random.Random(0)
    pacer, planned = engine.scheduler.pacer, []
    plan, steps = pacer.plan, engine.record_device_steps()
    pacer.plan = lambda *arguments: planned.append(plan(*arguments)) or planned[-1]
    for turn in range(300):
        if chance.random() < 0.1:
            engine.add(f"r{turn}", prompt(turn, chance.randint(1, 5000)), 1)
        limit_chunks(engine, chance.randint(50, 1500), sequence=turn)
        engine.step()
    assert [{chunk.id: chunk.tokens for chunk in chunks} for chunks in planned if chunks] == [
        step.chunks for step in steps
    ]
    assert any(len(step.chunks) > 1 for step in steps)


@each_device
@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])
def test_admission_charges_what_the_worker_claims_and_vllm_then_takes(device, asynchronous):
    check_charges(small_engine(device, asynchronous=asynchronous))


def test_mamba_without_prefix_caching_is_charged_one_state_for_each_group():
    check_charges(small_engine("mamba", flags=["--no-enable-prefix-caching"]))


def test_a_ring_buffer_is_charged_one_block_at_any_length(monkeypatch):
    def with_ring(config, layout, layers=kv_cache.layer_configs):
        ring = CircularBufferManager.layer_config(kv_cache._attention_spec(config))
        return layers(config, layout) | {"ring": ring}

    monkeypatch.setattr(kv_cache, "layer_configs", with_ring)
    check_charges(small_engine("gpt-oss"))


def check_charges(engine):
    chance = random.Random(0)
    reservations = engine.scheduler.pacer.reservations
    reservations.tick, reservations.ratio = lambda: None, 1.0
    for number in range(6):
        text = prompt(number, int(50 * 200 ** chance.random()))
        output_tokens = chance.choice([1, 30, 900])
        admission = admission_over(replica=report_over_the_wire(engine))
        admission.submit(ticket_for(engine, text, output_tokens), 0)
        admission.decide(0)
        charged = admission._fleet["replica"].first.charges["t"].blocks

        engine.add(f"r{number}", text, output_tokens)
        assert engine.scheduler.report().backlog_blocks == charged
        peak = 0
        while engine.busy:
            engine.step()
            peak = max(peak, used_blocks(engine))
        # A window is charged for its chunks in flight and for its growth, which never coincide.
        assert peak <= charged <= 1.25 * peak + 8, (len(text), output_tokens)


@each_device
def test_the_longest_prompt_that_admission_accepts_is_vllm_s_and_runs(device):
    engine = small_engine(device, kv_tokens=30_000)
    report, longest = report_over_the_wire(engine), engine.scheduler.max_model_len
    admission = admission_over(replica=report)
    assert (
        admission.submit(ticket_for(engine, prompt(0, longest + 800)), 0).reason is Reason.TOO_LARGE
    )
    assert admission.submit(ticket_for(engine, prompt(0, longest - 1)), 0) is None
    assert [type(decision) for decision in admission.decide(0)] == [Placement]
    text = prompt(0, longest - 1)
    engine.add("fits", text, 1)
    assert finish(engine) == {"fits": answer(text, 1)}
    assert engine.scheduler.tally.preemptions == 0


@each_device
def test_a_full_cache_preempts_nobody_while_all_output_is_reserved(device):
    engine, chance = small_engine(device, kv_tokens=30_000), random.Random(1)
    reservations = engine.scheduler.pacer.reservations
    reservations.tick, reservations.ratio = lambda: None, 1.0
    expected, tokens, peak = {}, defaultdict(list), 0
    for number in range(14):
        text = prompt(number % 3, chance.choice([0, 1000])) + prompt(
            number + 3, chance.randint(1, 6000)
        )
        length = chance.randint(1, 300)
        engine.add(f"r{number}", text, length)
        expected[f"r{number}"] = answer(text, length)
    while engine.busy:
        for output in engine.step():
            tokens[output.request_id] += output.new_token_ids
        peak = max(peak, used_blocks(engine))
    report = engine.scheduler.report()
    assert tokens == expected
    assert engine.scheduler.tally.preemptions == 0
    assert peak > 0.8 * report.shape.total_blocks
    assert report.free_blocks == report.shape.total_blocks


@each_device
def test_the_prefix_index_claims_no_more_than_vllm_would_hit_and_most_of_that(device):
    engine, chance = (
        small_engine(device, 25_000 if "gpt" in device else 60_000),
        random.Random(device),
    )
    admission = admission_over(replica=report_over_the_wire(engine))

    def claim(text):
        ticket = ticket_for(engine, text)
        fleet = admission._fleet
        return fleet.caches.most_cached(ticket)

    texts, claimed, hit, evicted = [[]], 0, 0, 0
    for number in range(30):
        earlier = chance.choice(texts[-6:])
        shared = chance.choice([0, len(earlier), chance.randint(0, len(earlier))])
        text = earlier[: min(shared, 5000)] + prompt(number, chance.randint(1, 3000))
        texts.append(text)
        limit_chunks(engine, chance.randint(200, 1024), sequence=number)
        send(engine, f"r{number}", text, chance.randint(1, 20))
        for _ in range(chance.randint(1, 30)):
            engine.step()
        report = report_over_the_wire(engine)
        admission.report("replica", report, 0)
        evicted += len(report.prefixes.evicted)

        for earlier in chance.sample(texts[1:], min(number + 1, 6)):
            whole_spans = earlier[: len(earlier) // SPAN_TOKENS * SPAN_TOKENS] or earlier
            cut = earlier[: chance.randint(1, len(earlier))]
            next_turn = earlier + prompt(-1, 200)
            for probe in (whole_spans, whole_spans + prompt(-1, 200), cut, next_turn):
                assert claim(probe) <= real_hit(engine, probe)
            claimed, hit = claimed + claim(next_turn), hit + real_hit(engine, next_turn)
    assert evicted
    assert claimed > 0.75 * hit > 0
