"""The host cache under vLLM's real scheduler and connector, over the modelled GPU."""

import random
from array import array

import pytest

from actors.common.messages import SPAN_TOKENS, Run
from benchmarks.harness.engines import ModelledEngine
from benchmarks.harness.modelled_tokens import answer
from scheduler.messages import Grant, Placement, SessionHint
from scheduler.targets import Targets
from tests.actors.engine.harness import finish, prompt

pytestmark = pytest.mark.engine

# The modelled GPU's blocks are tiny, so each chunk of 256 tokens takes one page.
PAGE = 4096
DEVICE_TOKENS, CONTEXT = 16_000, 4096


def engine_with(host_tokens, **options):
    options = {"kv_tokens": DEVICE_TOKENS} | options
    return ModelledEngine(gap_ms=30, host_cache_bytes=host_tokens // 256 * PAGE, **options)


def keys_of(tokens):
    ends = range(SPAN_TOKENS, len(tokens) + 1, SPAN_TOKENS)
    return [hash(array("i", tokens[:end]).tobytes()) for end in ends]


def send(engine, name, tokens, session=0, pause_ms=0.0, max_tokens=2):
    grant, hint = Grant(0, 0, 8192, 30, 0, Targets(30)), SessionHint(session, pause_ms)
    placement = Placement(name, "", "", grant, 10_000, 0, hint=hint)
    run = Run(name, b"", prefix_keys=keys_of(tokens), placement=placement)
    engine.scheduler.expect(run, engine.scheduler.now_ms())
    engine.add(name, tokens, max_tokens)


def computed(engine, tokens, session=0, **options):
    """The tokens that one turn has to compute."""
    before, name = engine.scheduler.tally.prefill_tokens, f"turn-{random.random()}"
    send(engine, name, tokens, session, **options)
    assert finish(engine)[name] == answer(tokens, 2)
    return engine.scheduler.tally.prefill_tokens - before


def reported(engine):
    report = engine.scheduler.report(snapshot=True)
    return set(report.prefixes.added), set(report.on_device.added)


@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])
def test_the_two_tiers_together_hold_more_than_either(asynchronous):
    engine = engine_with(4 * CONTEXT, asynchronous=asynchronous)
    contexts = {session: prompt(session, CONTEXT) for session in range(1, 7)}
    for session, tokens in contexts.items():
        computed(engine, tokens, session)
    for turn in 1, 2:
        for session, tokens in contexts.items():
            assert computed(engine, tokens + [5] * turn, session) == turn
    assert engine.scheduler.tally.host_hit_tokens > 6 * CONTEXT


def test_the_session_expected_back_last_is_the_one_that_is_lost():
    engine = engine_with(3 * CONTEXT)
    for session in range(1, 8):
        computed(engine, prompt(session, CONTEXT), session, pause_ms=1e7 * (session == 2))
    assert computed(engine, [*prompt(1, CONTEXT), 5], 1) == 1
    assert computed(engine, [*prompt(2, CONTEXT), 5], 2) > CONTEXT / 2


@pytest.mark.parametrize("layout", ["full", "gpt-oss", "mamba"])
def test_admission_is_told_of_a_context_in_the_host_cache_until_it_has_gone(layout):
    engine, first = engine_with(10 * CONTEXT, layout=layout), prompt(0, CONTEXT + 100)
    computed(engine, first, 1)
    for seed in range(1, 5):
        computed(engine, prompt(seed, CONTEXT))
    cached, on_device = reported(engine)
    assert set(keys_of(first)[-8:]) & (cached - on_device)
    assert computed(engine, [*first, 5], 1) < 800

    for seed in range(5, 60):
        computed(engine, prompt(seed, CONTEXT))
    assert not set(keys_of(first)) & reported(engine)[0]


def test_steady_decode_stays_on():
    engine = engine_with(4 * CONTEXT)
    send(engine, "stream", prompt(0, 1000), max_tokens=600)
    finish(engine)
    assert engine.scheduler.tally.steady_decode_hits > 590


@pytest.mark.parametrize("seed", range(3))
def test_under_pressure_every_block_that_is_found_holds_its_own_text(seed):
    """Follows each write and copy, with streams that overlap, are aborted and are preempted."""
    engine, rng = engine_with(12_000, kv_tokens=8000), random.Random(seed)
    steps, texts, got = engine.record_steps(), {}, {}
    histories = {session: prompt(0, 600) + prompt(session, 1500) for session in range(1, 9)}
    for number in range(60):
        session, name = rng.choice(list(histories)), f"turn-{number}"
        tokens = histories[session][: rng.choice([None, None, -300])] + prompt(100 + number, 70)
        histories[session] = texts[name] = tokens + answer(tokens, length := rng.randint(1, 300))
        send(engine, name, tokens, session, rng.random() * 1e4, length)
        for _ in range(rng.randint(0, 150)):
            for output in engine.step() if engine.busy else ():
                got.setdefault(output.request_id, []).extend(output.new_token_ids)
        if rng.random() < 0.1:
            engine.core.abort_requests([name])
    finish(engine)

    loads = check_blocks(steps, texts)
    policy = engine.scheduler.host_cache._policy
    assert loads > 10 and engine.scheduler.host_cache._saves > 10
    assert not (policy._running or policy._saving_tokens or engine.scheduler.host_cache._copies)
    assert not engine.scheduler.connector.connector_scheduler._req_status
    assert not engine.scheduler.reporter.keys.in_use.held


def check_blocks(steps, texts, size=16, per_chunk=16):
    """A block's content is the text up to its end. Returns the number of loads."""
    device, host, tables, stores, loads = {}, {}, {}, [], 0

    def pairs(chunks, blocks, first):
        slots = enumerate(blocks.block_ids, first % per_chunk)
        return [((chunks.block_ids[n // per_chunk], n % per_chunk), block) for n, block in slots]

    for step in steps:
        # The device starts a step's stores in the step after it.
        host |= {slot: device.get(block) for slot, block in stores}
        for job in step.kv_connector_metadata.load_jobs.values():
            copied = pairs(job.src_spec, job.dst_spec, job.dst_spec.block_indices[0])
            device |= {block: host.get(slot) for slot, block in copied}
            loads += 1
        cached = step.scheduled_cached_reqs
        starts = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for name, new in zip(cached.req_ids, cached.new_block_ids, strict=True):
            tables[name] += new[0] if new else []
        for request in step.scheduled_new_reqs:
            name, starts[request.req_id] = request.req_id, request.num_computed_tokens
            tables[name] = list(request.block_ids[0])
        for name, start in starts.items():
            end = start + step.num_scheduled_tokens[name]
            for at in range(start - start % size, end, size):
                device[tables[name][at // size]] = name, min(at + size, end)
        for request in step.scheduled_new_reqs:
            name = request.req_id
            for n, block in enumerate(tables[name][: starts[name] // size], 1):
                writer, end = device[block]
                assert texts[writer][:end] == texts[name][: n * size]
        jobs = step.kv_connector_metadata.store_jobs.values()
        stores = [pair for job in jobs for pair in pairs(job.dst_spec, job.src_spec, 0)]
    return loads
