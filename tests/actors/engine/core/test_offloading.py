"""`--kv-offloading-size`, with vLLM's real connector over the modelled GPU."""

import pytest
from vllm import SamplingParams

from benchmarks.harness.engines import ModelledEngine
from benchmarks.harness.modelled_tokens import answer
from tests.actors.engine.harness import finish, prompt

pytestmark = pytest.mark.engine

BLOCK = 16
DOCUMENT = prompt(1, 4000)
STORE_OUTPUT = '{"kv_connector_extra_config":{"offload_prompt_only":false}}'


def offloading_engine(*flags, **options):
    return ModelledEngine(
        "--kv-offloading-size", "1", *flags, gap_ms=30, **{"kv_tokens": 16_000} | options
    )


def offload(engine, *prompts, max_tokens=1):
    """Leaves the prompts in host memory, and none on the device."""
    for index, tokens in enumerate(prompts):
        engine.add(f"earlier-{index}", tokens, max_tokens)
        finish(engine)
    assert engine.scheduler.reset_prefix_cache()


@pytest.mark.parametrize("layout", ["full", "gpt-oss", "mamba"])
def test_an_offloaded_prefix_is_reported_as_the_prefill_that_vllm_then_does(layout):
    engine = offloading_engine(layout=layout, kv_tokens=32_000)
    offload(engine, [*DOCUMENT, 5])
    steps = engine.record_device_steps()
    engine.add("again", DOCUMENT + prompt(2, 100), 1)
    reported = []
    for _ in range(3):  # Before the load, and while it runs.
        reported.append(engine.scheduler.report().backlog_tokens)
        engine.step()
    finish(engine)
    computed = sum(step.chunks.get("again", 0) for step in steps)
    assert computed == 4100 - 4000 // engine.scheduler.block_size * engine.scheduler.block_size
    assert reported == [computed] * 3


def test_an_offloaded_prefix_leaves_the_step_s_budget_to_other_prompts():
    engine = offloading_engine()
    offload(engine, DOCUMENT)
    engine.add("stream", prompt(0, 50), 200)
    engine.step()
    steps = engine.record_steps()
    engine.add("again", DOCUMENT + prompt(2, 100), 1)
    engine.add("fresh", prompt(3, 6000), 1)
    engine.step()
    assert [job.req_id for job in steps[0].kv_connector_metadata.load_jobs.values()] == ["again"]
    assert steps[0].num_scheduled_tokens["fresh"] > 100


def test_the_rest_of_a_loaded_prompt_is_paced():
    engine = offloading_engine()
    offload(engine, DOCUMENT)
    engine.add("stream", prompt(0, 50), 200)
    engine.step()
    steps = engine.record_device_steps()
    engine.add("again", DOCUMENT + prompt(2, 5000), 1)
    finish(engine)
    assert sum(step.chunks.get("again", 0) for step in steps) == 5000
    assert max(step.elapsed_ms for step in steps) <= 30


def test_loaded_prompts_and_fresh_ones_do_not_wait_for_each_other_s_blocks():
    engine = offloading_engine(kv_tokens=4800)
    documents = [prompt(seed, 2000) for seed in range(3)]
    offload(engine, *documents)
    outputs = []
    for index, document in enumerate(documents):
        engine.add(f"again-{index}", document + prompt(10 + index, 1500), 4)
        outputs += engine.step()
        engine.add(f"fresh-{index}", prompt(20 + index, 2500), 4, priority=-1)
        outputs += engine.step()
    assert len(outputs) + sum(map(len, finish(engine).values())) == 6 * 4


def follow_blocks(steps, tokens_of):
    """Replays the steps' writes and copies. Returns the text that each request found in blocks."""
    device, host, tables, found, stores = {}, {}, {}, {}, []
    for step in steps:
        # The device starts a step's stores in the step after it.
        host |= {chunk: device[block] for block, chunk in stores}
        copies = step.kv_connector_metadata
        for job in copies.load_jobs.values():
            chunks = zip(job.src_spec.block_ids, job.dst_spec.block_ids, strict=True)
            device |= {block: host[chunk] for chunk, block in chunks}
        cached = step.scheduled_cached_reqs
        starts = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for name, new in zip(cached.req_ids, cached.new_block_ids, strict=True):
            tables[name] += new[0] if new else []
        for request in step.scheduled_new_reqs:
            name, start = request.req_id, request.num_computed_tokens
            tables[name], starts[name] = list(request.block_ids[0]), start
            found[name] = [t for block in tables[name][: start // BLOCK] for t in device[block]]
        for name, start in starts.items():
            end = start + step.num_scheduled_tokens[name]
            for at in range(start - start % BLOCK, end, BLOCK):
                device[tables[name][at // BLOCK]] = tokens_of[name][at : min(at + BLOCK, end)]
        stores = [
            pair
            for job in copies.store_jobs.values()
            for pair in zip(job.src_spec.block_ids, job.dst_spec.block_ids, strict=True)
        ]
    return found


@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])
def test_a_continued_stream_loads_only_the_blocks_of_its_own_text(asynchronous):
    engine = offloading_engine("--kv-transfer-config", STORE_OUTPUT, asynchronous=asynchronous)
    steps, question = engine.record_steps(), prompt(1, 100)
    offload(engine, question, max_tokens=100)
    # This stream was sampled elsewhere, and agrees with the stored answer for 50 tokens.
    delivered = answer(question, 50) + prompt(2, 30)
    request = engine.request("continued", question, SamplingParams(max_tokens=90, temperature=0))
    request.append_output_token_ids(delivered)
    request.num_preemptions, request.prefill_stats = 1, None
    engine.core.add_request(request)

    rest = finish(engine)["continued"]
    assert rest == answer(question + delivered, 10)
    texts = {
        "earlier-0": question + answer(question, 100),
        "continued": question + delivered + rest,
    }
    assert follow_blocks(steps, texts)["continued"] == (question + delivered)[:144]
