"""A hybrid cache, drafts and logprobs together, as a client of either server sees them."""

import json
import random

import httpx
import pytest

from benchmarks.harness.modelled_gpu.options import Speculation
from benchmarks.harness.modelled_tokens import answer, logprobs_of
from benchmarks.harness.servers import modelled_flags

FLAGS = modelled_flags(layout="mamba", speculation=Speculation(), noise=0.03)


def check_tokens_and_logprobs(url, headers=None):
    """The server at `url` was started with `FLAGS`."""
    text = random.Random(0).choices(range(1000, 40_000), k=2000)
    expected = answer(text, 200)
    body = {"prompt": text, "max_tokens": 200, "temperature": 0, "return_token_ids": True}
    with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as client:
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
