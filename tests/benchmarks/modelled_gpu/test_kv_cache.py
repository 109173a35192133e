"""The KV layouts, as vLLM's own scheduler and block pool treat them."""

import random

import pytest

from benchmarks.harness.engines import ModelledEngine
from benchmarks.harness.modelled_gpu.options import LAYOUTS, Speculation
from benchmarks.harness.modelled_tokens import answer
from benchmarks.harness.servers import modelled_flags
from tests.actors.engine.harness import finish, prompt

pytestmark = pytest.mark.engine


def stock(layout, *flags, **options):
    return ModelledEngine(*flags, layout=layout, paced=False, asynchronous=False, **options)


def chunks_of(engine, tokens):
    steps = engine.record_device_steps()
    engine.add("a", tokens, 1)
    assert finish(engine)["a"] == answer(tokens, 1)
    return [step.chunks["a"] for step in steps]


@pytest.mark.parametrize(
    ("layout", "block_size", "held_blocks"),
    [
        ("full", 16, [313]),
        ("gpt-oss", 16, [313, 9]),
        ("gemma", 16, [313, 65, 65, 65, 65, 65]),
        ("mamba", 784, [7, 1, 1, 1]),
        ("mamba-fp8", 1568, [4, 1, 1, 1]),
        ("mamba-checkpoints", 832, [7, 1, 1, 1]),
    ],
)
def test_a_stream_holds_all_its_tokens_only_in_the_full_attention_group(
    layout, block_size, held_blocks
):
    engine = stock(layout, kv_tokens=100_000)
    cache = engine.scheduler.kv_cache_manager
    assert engine.scheduler.block_size == block_size
    assert cache.block_pool.get_num_free_blocks() == 100_000 // block_size
    engine.add("a", prompt(0, 4995), 100)
    while engine.scheduler.requests["a"].num_output_tokens < 5:
        engine.step()
    held = [sum(not block.is_null for block in group) for group in cache.get_blocks("a").blocks]
    assert sorted(held, reverse=True) == held_blocks


@pytest.mark.parametrize(
    ("layout", "first", "again"),
    [
        ("gpt-oss", [3024, 1976], [8]),
        ("gemma", [3024, 1976], [8]),
        ("mamba", [2352, 2352, 296], [296]),
        ("mamba-fp8", [1568, 1568, 1568, 296], [296]),
        ("mamba-checkpoints", [2496, 2504], [8]),
    ],
)
def test_mamba_chunks_end_on_blocks_and_a_repeated_prompt_hits(layout, first, again):
    engine = stock(layout, chunk_size=2000)
    assert chunks_of(engine, prompt(0, 5000)) == first
    assert chunks_of(engine, prompt(0, 5000)) == again


@pytest.mark.parametrize("layout", ["gpt-oss", "mamba"])
def test_a_hybrid_cache_misses_a_shared_prefix_until_it_has_seen_prompts_part_there(layout):
    engine, shared = stock(layout, chunk_size=2000), prompt(0, 3136)
    computed = [sum(chunks_of(engine, shared + prompt(seed, 2000))) for seed in (1, 2, 3)]
    assert computed == [5136, 5136, 2000]


def test_without_prefix_caching_mamba_chunks_are_not_cut_at_blocks():
    engine = stock("mamba", "--no-enable-prefix-caching", chunk_size=2000)
    assert chunks_of(engine, prompt(0, 5000)) == [3024, 1976]


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("speculation", [None, Speculation()], ids=["plain", "drafts"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_answers_stay_exact_through_shared_prefixes_and_preemption(
    layout, speculation, asynchronous
):
    kv_tokens = 48_000 if "mamba" in layout or layout == "gemma" else 12_000
    engine = ModelledEngine(
        layout=layout,
        speculation=speculation,
        asynchronous=asynchronous,
        kv_tokens=kv_tokens,
        chunk_size=2048,
    )
    chance, expected, tokens = random.Random(0), {}, {}
    for number in range(16):
        # Lengths one past a block leave a single token to compute, which vLLM pads with drafts.
        text = prompt(number % 3, chance.choice([1, 17, 700, 785, 1569, 2500]))
        expected[str(number)], tokens[str(number)] = answer(text, chance.randint(1, 150)), []
        engine.add(str(number), text, len(expected[str(number)]))
        for _ in range(chance.randint(1, 8)):
            for output in engine.step():
                tokens[output.request_id] += output.new_token_ids
        if number % 5 == 4:
            engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    assert finish(engine, tokens) == expected
    assert engine.scheduler.tally.preemptions


def test_an_unknown_layout_is_refused_before_anything_starts():
    with pytest.raises(ValueError, match="'jamba' is not a KV layout; choose from full, gpt-oss"):
        modelled_flags(layout="jamba")
