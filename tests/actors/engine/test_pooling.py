import httpx
import numpy as np
import pytest
import torch
from transformers import AutoModel

from cluster.config import DEFAULT_MODEL
from tests.actors.engine.local import local_server

pytestmark = pytest.mark.engine


def test_a_decoder_embeds_a_long_input_in_chunks():
    tokens = list(range(1000, 1200))
    flags = ["--runner", "pooling", "--convert", "embed", "--dtype", "float32"]
    flags += ["--max-model-len", "200", "--kv-cache-memory-bytes", "64M"]
    with local_server(*flags, chunk_size=64) as server:
        response = httpx.post(f"{server.url}/v1/embeddings", json={"input": tokens}, timeout=None)
        assert server.metric("paceline_chunks_total") >= 4
    with torch.no_grad():
        model = AutoModel.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
        last = model(torch.tensor([tokens])).last_hidden_state[0, -1]
    expected = (last / last.norm()).numpy()
    assert np.abs(response.json()["data"][0]["embedding"] - expected).max() < 1e-4
