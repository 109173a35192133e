"""The steady-decode path against vLLM's own methods, which are what runs with the switch off."""

import random
from typing import NamedTuple

import pytest
from msgspec import structs
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.single_type_kv_cache_manager import RSWAManager

from actors.engine.core.steady import Fallback, SteadyDecode
from actors.engine.core.waiting import waiting_requests
from benchmarks.harness.engines import ModelledEngine
from benchmarks.harness.modelled_gpu.options import LAYOUTS, Layout, Speculation
from benchmarks.harness.modelled_tokens import answer
from tests.actors.engine.harness import finish, give_encoder, image, prompt

pytestmark = pytest.mark.engine

TURNS = 300
REQUEST_STATE = (
    "status",
    "num_computed_tokens",
    "num_in_flight_tokens",
    "num_output_placeholders",
    "num_output_placeholder_steps",
    "is_prefill_chunk",
    "num_preemptions",
    "block_hashes",
    "spec_token_ids",
    "last_sched_seq",
)


MAMBA_STATE = (
    "last_state_block_idx",
    "_num_retired_blocks",
    "_checkpoints",
    "_mid_block_states",
    "_req_tip",
    "cached_blocks_this_step",
)


def snapshot(engine):
    scheduler = engine.scheduler
    cache = scheduler.kv_cache_manager
    pool, managers = cache.block_pool, cache.coordinator.single_type_managers
    return {
        "blocks": [(block.ref_cnt, block.block_hash) for block in pool.blocks],
        "free": [block.block_id for block in pool.free_block_queue.get_all_free_blocks()],
        "tables": {name: cache.get_block_ids(name) for name in scheduler.requests},
        "cached": [dict(manager.num_cached_block) for manager in managers],
        "mamba": [getattr(manager, field, None) for manager in managers for field in MAMBA_STATE],
        "running": [request.request_id for request in scheduler.running],
        "waiting": sorted(request.request_id for request in waiting_requests(scheduler)),
        "requests": {
            name: [getattr(request, field) for field in REQUEST_STATE]
            for name, request in scheduler.requests.items()
        },
        "encoder": scheduler.encoder_cache_manager.num_freeable_slots,
        "step": (scheduler.current_step, scheduler.sched_step_seq, scheduler.processed_step_seq),
    }


def copies(metadata):
    """The offloading connector's orders to the device."""
    if metadata is None:
        return None
    jobs = [
        (number, job.req_id, list(job.src_spec.block_ids), list(job.dst_spec.block_ids))
        for number, job in (metadata.load_jobs | metadata.store_jobs).items()
    ]
    return jobs, metadata.jobs_to_flush


def comparable(step):
    new = [(r.req_id, r.block_ids, r.num_computed_tokens) for r in step.scheduled_new_reqs]
    updates = {name: list(items) for name, items in step.encoder_input_updates.items()}
    return vars(step) | {
        "scheduled_new_reqs": new,
        "encoder_input_updates": updates,
        "kv_connector_metadata": copies(step.kv_connector_metadata),
    }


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
    kind = seed % 10 / 10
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


class ShiftingDrafts:
    """Takes the place of `dynamic_sd_lookup`, with a length that varies by step and by batch."""

    def __init__(self, scheduler):
        self.scheduler = scheduler

    def __getitem__(self, requests):
        return (self.scheduler.current_step // 5 + requests) % 4


# Windows and blocks are far smaller than a real model's, so that short requests cross many edges.
SMALL_LAYOUTS = {
    "window": Layout(sliding_groups=2, window_tokens=37),
    "states": Layout(mamba_groups=2),
    "checkpoints": Layout(mamba_groups=1, least_block_size=64, checkpoints_within_chunk=True),
    "window+states": Layout(sliding_groups=1, window_tokens=32, mamba_groups=1),
}
NO_CACHING = "--no-enable-prefix-caching"
OFFLOAD = "--kv-offloading-size 0.002"
# A tier so small that it refuses some blocks, which also stores what is generated.
OFFLOAD_ALL = (
    "--kv-offloading-size 0.00005 "
    '--kv-transfer-config {"kv_connector_extra_config":{"offload_prompt_only":false}}'
)


class Setup(NamedTuple):
    flags: str = ""
    layout: str = "full"
    kv_tokens: int = 640
    drafts: str | None = None


SETUPS = {
    "blocks-of-8": Setup("--block-size 8"),
    "blocks-of-32": Setup("--block-size 32"),
    "no-caching": Setup(NO_CACHING),
    "sliding": Setup("", "window", 1280),
    "mamba": Setup("", "states", 960),
    "mamba-no-caching": Setup(NO_CACHING, "states", 768),
    "mamba-partial-hits": Setup("--prefix-match-unit 16", "checkpoints", 1536),
    "drafts": Setup(drafts="paced"),
    "sliding-drafts": Setup("", "window", 1280, drafts="shifting"),
    "mamba-drafts": Setup("", "states", 1600, drafts="shifting"),
    "offload": Setup(f"{OFFLOAD} --max-num-inflight-kv-loads 1"),
    "offload-all": Setup(OFFLOAD_ALL),
    "everything": Setup(OFFLOAD, "window+states", 1600, drafts="shifting"),
}
# Building one takes longer than a whole comparison, so engines share them: with drafts, or not.
GRAMMAR_BACKENDS = {False: {}, True: {}}


def engine_for(setup, monkeypatch, **options):
    for name, layout in SMALL_LAYOUTS.items():
        monkeypatch.setitem(LAYOUTS, name, layout)
    engine = ModelledEngine(
        *("--max-model-len", "300", "--max-num-seqs", "12", *setup.flags.split()),
        kv_tokens=setup.kv_tokens,
        chunk_size=64,
        layout=setup.layout,
        speculation=Speculation() if setup.drafts else None,
        **options,
    )
    engine.core.structured_output_manager.backends = GRAMMAR_BACKENDS[bool(setup.drafts)]
    if setup.drafts == "shifting":
        engine.scheduler._drafts = None  # Or the pacer would put its own lookup back.
        engine.scheduler.dynamic_sd_lookup = ShiftingDrafts(engine.scheduler)
    return engine


@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("name", SETUPS)
def test_every_step_and_block_is_as_vllm_would_have_it(name, asynchronous, monkeypatch):
    setup = SETUPS[name]
    fast, full = engines = [
        engine_for(setup, monkeypatch, steady=on, asynchronous=asynchronous) for on in (True, False)
    ]
    steps = [give_encoder(engine, 25).record_steps() for engine in engines]
    pools = [engine.scheduler.kv_cache_manager.block_pool for engine in engines]
    withheld, tally = [[], []], fast.scheduler.tally
    chance = random.Random(f"{name}{asynchronous}")
    hits_with_waiters = loads = drafts_in_hits = 0

    for turn in range(20_000):
        if turn > TURNS and not fast.busy:
            break
        event = chance.random() if turn < TURNS else 1
        victim = chance.choice([*fast.scheduler.requests, "nobody"])
        pause = chance.choice([PauseState.PAUSED_NEW, PauseState.PAUSED_ALL])
        seed = chance.randrange(20)  # Prompts come again, after they have left the device.
        for engine in engines:
            if event < 0.08:
                engine.core.add_request(random_request(engine, f"r{turn}", seed))
            elif event < 0.09:
                engine.core.abort_requests([victim])
            engine.scheduler.set_pause_state(pause if 0.1 < event < 0.16 else PauseState.UNPAUSED)
        # Leaving no block free forces preemptions, and empties the prefix cache.
        has_run_out = tally.preemptions >= 3 and tally.fallbacks[Fallback.NO_FREE_BLOCKS]
        # Only a stream's growth preempts. Half-done prompts would wait for these blocks for ever.
        running = fast.scheduler.running
        has_streams = any(not request.is_prefill_chunk for request in running)
        shortage = turn > 100 and len(running) > 1 and has_streams and not has_run_out
        for pool, blocks in zip(pools, withheld, strict=True):
            if shortage:
                blocks += pool.get_new_blocks(pool.get_num_free_blocks())
            else:
                pool.free_blocks(blocks)
                blocks.clear()

        hits = fast.scheduler.tally.steady_decode_hits
        assert told(fast.step()) == told(full.step())
        assert [comparable(step) for step in steps[0]] == [comparable(step) for step in steps[1]]
        assert snapshot(fast) == snapshot(full)
        if fast.scheduler.tally.steady_decode_hits > hits:
            hits_with_waiters += bool(waiting_requests(fast.scheduler))
            drafts_in_hits += len(steps[0][0].scheduled_spec_decode_tokens)
        loads += len(fast.scheduler.kv_holding_waiting)
        steps[0].clear()
        steps[1].clear()

    assert not fast.busy
    assert tally.steady_decode_hits > sum(tally.fallbacks.values())
    assert hits_with_waiters and tally.preemptions and tally.encoder_tokens
    assert bool(tally.prefix_hit_tokens) == (NO_CACHING not in setup.flags)
    assert bool(drafts_in_hits) == bool(setup.drafts)
    assert bool(loads) == (OFFLOAD in setup.flags) or setup.flags == OFFLOAD_ALL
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


def test_a_kind_of_kv_cache_that_it_does_not_know_falls_back():
    scheduler = ModelledEngine().scheduler
    scheduler.kv_cache_manager.coordinator.single_type_managers[0].__class__ = RSWAManager
    assert SteadyDecode(scheduler, enabled=True).schedule(prefilling=False).value == "hybrid_cache"


def test_drafts_that_overflow_the_token_budget_fall_back_with_nothing_changed():
    engine = ModelledEngine(speculation=Speculation(), gap_ms=1000)
    for index in range(4):
        engine.add(f"r{index}", prompt(index, 20), 200)
    for _ in range(10):
        engine.step()
    steady, before = SteadyDecode(engine.scheduler, enabled=True), snapshot(engine)
    engine.scheduler.max_num_scheduled_tokens = 15
    assert steady.schedule(prefilling=False).value == "speculative"
    assert snapshot(engine) == before
    engine.scheduler.max_num_scheduled_tokens = 16
    assert steady.schedule(prefilling=False).total_num_scheduled_tokens == 16
