"""The steady-decode path against vLLM's own methods, which are what runs with the switch off."""

import random

import pytest
from msgspec import structs
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.core.sched.interface import PauseState

from actors.engine.core.steady import Fallback, SteadyDecode
from benchmarks.harness.engines import ModelledEngine
from benchmarks.harness.modelled_tokens import answer
from tests.actors.engine.harness import finish, give_encoder, image, prompt

pytestmark = pytest.mark.engine

REQUEST_STATE = (
    "status",
    "num_computed_tokens",
    "num_in_flight_tokens",
    "num_output_placeholders",
    "num_output_placeholder_steps",
    "is_prefill_chunk",
    "num_preemptions",
    "block_hashes",
)


def snapshot(engine):
    scheduler = engine.scheduler
    cache = scheduler.kv_cache_manager
    pool, (manager,) = cache.block_pool, cache.coordinator.single_type_managers
    return {
        "blocks": [(block.ref_cnt, block.block_hash) for block in pool.blocks],
        "free": [block.block_id for block in pool.free_block_queue.get_all_free_blocks()],
        "tables": {name: cache.get_block_ids(name) for name in scheduler.requests},
        "cached": dict(manager.num_cached_block),
        "running": [request.request_id for request in scheduler.running],
        "waiting": sorted(request.request_id for request in scheduler.waiting),
        "requests": {
            name: [getattr(request, field) for field in REQUEST_STATE]
            for name, request in scheduler.requests.items()
        },
        "encoder": scheduler.encoder_cache_manager.num_freeable_slots,
        "step": scheduler.current_step,
    }


def comparable(step):
    new = [(r.req_id, r.block_ids, r.num_computed_tokens) for r in step.scheduled_new_reqs]
    updates = {name: list(items) for name, items in step.encoder_input_updates.items()}
    return vars(step) | {"scheduled_new_reqs": new, "encoder_input_updates": updates}


def told(outputs):
    return {
        o.request_id: structs.replace(o, events=[event.type for event in o.events or ()])
        for o in outputs
    }


def random_request(engine, name, seed):
    chance = random.Random(seed)
    shared = list(range(100, 100 + chance.choice([0, 40, 96])))
    prompt = shared + chance.choices(range(500, 900), k=chance.randint(12, 120))
    length = chance.randint(1, 200)
    params = {"max_tokens": length, "temperature": 0}
    options = {"priority": chance.randint(0, 1), "client_index": chance.randint(0, 2)}
    kind = chance.random()
    if kind < 0.3:
        params["stop_token_ids"] = [chance.choice(answer(prompt, length))]
    elif kind < 0.4:
        params["structured_outputs"] = StructuredOutputsParams(regex="[a-z ]{400}")
        params["structured_outputs"]._backend = "xgrammar"
    elif kind < 0.6:
        options["mm_features"] = [image(f"image-{chance.randrange(4)}", len(prompt) - 10, 10)]
    request = engine.request(name, prompt, SamplingParams(**params), **options)
    if request.use_structured_output:
        request.structured_output_request._grammar.result()  # Or the two would differ by a race.
    return request


@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize(
    ("block_size", "caching"), [(8, True), (16, True), (32, True), (16, False)]
)
def test_every_step_and_block_is_as_vllm_would_have_it(asynchronous, block_size, caching):
    flags = ["--block-size", str(block_size), "--max-model-len", "300", "--max-num-seqs", "12"]
    flags += [] if caching else ["--no-enable-prefix-caching"]
    fast, full = engines = [
        ModelledEngine(*flags, steady=on, asynchronous=asynchronous, kv_tokens=640, chunk_size=64)
        for on in (True, False)
    ]
    steps = [give_encoder(engine, 25).record_steps() for engine in engines]
    chance = random.Random(f"{asynchronous}{block_size}")
    hits_with_waiters = 0

    for turn in range(20_000):
        if turn > 1000 and not fast.busy:
            break
        event = chance.random() if turn < 1000 else 1
        victim = chance.choice([*fast.scheduler.requests, "nobody"])
        pause = chance.choice([PauseState.PAUSED_NEW, PauseState.PAUSED_ALL])
        for engine in engines:
            if event < 0.05:
                engine.core.add_request(random_request(engine, f"r{turn}", turn))
            elif event < 0.06:
                engine.core.abort_requests([victim])
            engine.scheduler.set_pause_state(pause if 0.1 < event < 0.12 else PauseState.UNPAUSED)

        hits = fast.scheduler.tally.steady_decode_hits
        assert told(fast.step()) == told(full.step())
        assert [comparable(step) for step in steps[0]] == [comparable(step) for step in steps[1]]
        assert snapshot(fast) == snapshot(full)
        steps[0].clear()
        steps[1].clear()
        hits_with_waiters += fast.scheduler.tally.steady_decode_hits > hits and bool(
            fast.scheduler.waiting
        )

    tally = fast.scheduler.tally
    assert not fast.busy
    assert tally.steady_decode_hits > sum(tally.fallbacks.values())
    assert hits_with_waiters and tally.preemptions and tally.encoder_tokens
    assert bool(tally.prefix_hit_tokens) == caching
    assert set(tally.fallbacks) == {Fallback.PREFILL, Fallback.PAUSED, Fallback.NO_FREE_BLOCKS}
    assert full.scheduler.tally.steady_decode_hits == 0
    assert set(full.scheduler.tally.fallbacks) == {Fallback.OFF}


def test_only_the_step_that_a_request_joins_in_falls_back():
    engine = ModelledEngine()
    for index in range(64):
        engine.add(f"r{index}", prompt(index, 5 + index % 16), 40 + index)
    for _ in range(20):
        engine.step()
    engine.scheduler.tally.clear()
    engine.add("late", prompt(99, 30), 10)
    finish(engine)
    assert engine.scheduler.tally.fallbacks.total() == 1


@pytest.mark.parametrize(
    ("attribute", "value", "reason"),
    [
        ("connector", object(), "connector"),
        ("ec_connector", object(), "connector"),
        ("use_pp", True, "pipeline_parallel"),
        ("hash_block_size", 8, "hybrid_cache"),
        ("num_spec_tokens", 3, "speculative"),
    ],
)
def test_what_it_does_not_handle_falls_back_with_nothing_changed(attribute, value, reason):
    engine = ModelledEngine()
    engine.add("a", range(100, 120), 50)
    for _ in range(5):
        engine.step()
    assert hasattr(engine.scheduler, attribute)
    setattr(engine.scheduler, attribute, value)
    before = snapshot(engine)
    assert SteadyDecode(engine.scheduler, enabled=True).schedule(prefilling=False).value == reason
    assert snapshot(engine) == before
