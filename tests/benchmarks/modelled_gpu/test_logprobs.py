from collections import defaultdict

import pytest
from vllm import SamplingParams

from benchmarks.harness.engines import ModelledEngine
from benchmarks.harness.modelled_gpu.options import Speculation
from benchmarks.harness.modelled_tokens import answer, logprobs_of, top_logprobs
from tests.actors.engine.harness import prompt

pytestmark = pytest.mark.engine
PROMPT = prompt(0, 300)
TEXT = PROMPT + answer(PROMPT, 30)


def outputs_of(engine, preempt_at=None, **params_by_name):
    for name, params in params_by_name.items():
        sampling = SamplingParams(max_tokens=30, temperature=0, **params)
        engine.core.add_request(engine.request(name, PROMPT, sampling))
    outputs, steps = defaultdict(list), 0
    while engine.busy:
        for output in engine.step():
            outputs[output.request_id].append(output)
        if (steps := steps + 1) == preempt_at:
            engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    return outputs


def rows_of(parts):
    """(token ids, logprobs, rank) for each position."""
    return [row for part in parts for row in zip(*(c.tolist() for c in part[:3]), strict=True)]


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("speculation", [None, Speculation()], ids=["plain", "drafts"])
def test_each_request_in_a_batch_gets_the_logprobs_that_it_asked_for(speculation, asynchronous):
    engine = ModelledEngine(speculation=speculation, asynchronous=asynchronous, chunk_size=128)
    named = {"logprob_token_ids": [7, 30_000]}
    outputs = outputs_of(engine, top={"logprobs": 3}, none={}, own={"logprobs": 0}, named=named)
    assert all(output.new_logprobs is None for output in outputs.pop("none"))
    rows = {name: rows_of(o.new_logprobs for o in own) for name, own in outputs.items()}
    expected = list(zip(TEXT[300:], logprobs_of(TEXT)[299:], [1] * 30, strict=True))
    for own in rows.values():
        assert [(ids[0], values[0], rank) for ids, values, rank in own] == expected
    for position, (ids, values, _) in enumerate(rows["top"], start=300):
        assert dict(zip(ids[1:], values[1:], strict=True)) == top_logprobs(TEXT[:position], 3)
    ids, values, _ = rows["named"][0]
    assert ids[1:3] == [7, 30_000]
    assert values[1] == logprobs_of([*PROMPT, 7])[-1]


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("preempt_at", [None, 2, 10], ids=["whole", "in-prefill", "in-decode"])
def test_prompt_logprobs_come_once_with_the_first_token(asynchronous, preempt_at):
    engine = ModelledEngine(asynchronous=asynchronous, chunk_size=128)
    first, *rest = outputs_of(engine, preempt_at, a={"prompt_logprobs": 2})["a"]
    assert all(output.new_prompt_logprobs_tensors is None for output in rest)
    rows = rows_of([first.new_prompt_logprobs_tensors])
    assert [ids[0] for ids, _, _ in rows] == PROMPT[1:]
    assert [values[0] for _, values, _ in rows] == logprobs_of(PROMPT)
    ids, values, rank = rows[9]
    assert dict(zip(ids[1:], values[1:], strict=True)) == top_logprobs(PROMPT[:10], 2)
    assert list(top_logprobs(PROMPT[:10], rank))[-1] == PROMPT[10]
