"""A hybrid cache, drafts and logprobs together, as a client of either server sees them."""

import contextlib
import json

import httpx
import pytest

from benchmarks.harness import servers
from benchmarks.harness.modelled_gpu.options import Speculation
from benchmarks.harness.modelled_tokens import answer, logprobs_of
from tests.actors.engine.harness import prompt

pytestmark = pytest.mark.engine


@contextlib.contextmanager
def vllm_serve(*flags):
    with servers.vllm_serve(1, *flags) as (server,):
        yield server


@pytest.mark.parametrize("serve", [servers.paceline, vllm_serve])
def test_a_client_can_check_the_tokens_and_logprobs_of_a_hybrid_model_with_drafts(serve):
    flags = servers.modelled_flags(layout="mamba", speculation=Speculation(), noise=0.03)
    text = prompt(0, 2000)
    expected = answer(text, 200)
    body = {"prompt": text, "max_tokens": 200, "temperature": 0, "return_token_ids": True}
    with (
        serve(*flags) as server,
        httpx.Client(base_url=server.url, timeout=120, trust_env=False) as client,
    ):
        streamed = client.post("/v1/completions", json=body | {"stream": True})
        scored = client.post("/v1/completions", json=body | {"logprobs": 1, "prompt_logprobs": 0})

    events = [json.loads(line[6:]) for line in streamed.iter_lines() if line.startswith("data: {")]
    bursts = [event["choices"][0]["token_ids"] for event in events]
    assert [token for burst in bursts for token in burst] == expected
    assert len(bursts) < 100

    (choice,) = scored.raise_for_status().json()["choices"]
    assert choice["token_ids"] == expected
    rows = zip(text[1:], choice["prompt_logprobs"][1:], strict=True)
    given = [row[str(token)]["logprob"] for token, row in rows]
    given += choice["logprobs"]["token_logprobs"]
    assert given == pytest.approx(logprobs_of(text + expected))
