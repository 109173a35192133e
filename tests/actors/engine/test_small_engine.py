"""The real model with small chunks, a tiny KV cache and steady decode off."""

import openai
import pytest

from tests.actors.engine.local import local_server
from tests.reference import assert_as_transformers, greedy, story

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def server():
    flags = ["--dtype=float32", "--max-model-len", "200"]
    flags += ["--block-size", "16", "--num-gpu-blocks-override", "25"]
    with local_server(*flags, chunk_size=23, steady_decode=False) as running:
        yield running


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def test_in_small_chunks_with_the_fast_path_off(client, server):
    completion = greedy(client, story("wind", 9), 8)
    assert_as_transformers(completion)
    assert server.metric("paceline_chunks_total") >= completion.usage.prompt_tokens / 23
    assert server.metric("paceline_steady_decode_hits_total") == 0
    assert server.metric("paceline_steady_decode_fallbacks_total", reason="off") > 8


def test_after_a_preemption(client, server):
    assert_as_transformers(greedy(client, ["The cat", "A ship", "My aunt", "No"], 100))
    assert server.metric("paceline_preemptions_total") > 0
