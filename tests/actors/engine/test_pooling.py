import httpx
import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from actors.engine import wire
from benchmarks.harness.servers import EMBEDDER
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

        def post(route, tenant="search", **body):
            url, headers = server.keyed_url + route, {"x-api-key": tenant}
            answer = httpx.post(url, json=body, headers=headers, timeout=None)
            assert answer.is_success, answer.text
            assert wire.decode_request(server.line.started[-1].request).cache_salt
            return server.line.cached_tokens[server.line.started[-1].id]

        assert post("/pooling", input=tokens[:40]) == 0 < post("/v1/embeddings", input=tokens[:40])
        assert post("/v1/embeddings", "ads", input=tokens[:40]) == 0
        post("/v2/embed", texts=["a", "b"])
        post("/v2/rerank", query="a", documents=["b"])
        post("/score", queries="a", documents=["b"])
    with torch.no_grad():
        model = AutoModel.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
        last = model(torch.tensor([tokens])).last_hidden_state[0, -1]
    expected = (last / last.norm()).numpy()
    assert np.abs(response.json()["data"][0]["embedding"] - expected).max() < 1e-4


def test_a_classifier_with_three_labels_classifies_and_does_not_rerank(tmp_path):
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(EMBEDDER, num_labels=3).eval()
    model.classifier.weight.data.normal_()
    model.save_pretrained(tmp_path)
    (tokenizer := AutoTokenizer.from_pretrained(EMBEDDER)).save_pretrained(tmp_path)
    with local_server("--dtype", "float32", model=str(tmp_path)) as server:
        answer = httpx.post(f"{server.url}/classify", json={"input": "Fine."}, timeout=None).json()
        refusal = httpx.post(f"{server.url}/v1/rerank", json={"query": "a", "documents": ["b"]})
    with torch.no_grad():
        expected = model(**tokenizer("Fine.", return_tensors="pt")).logits[0].softmax(0).numpy()
    assert np.abs(answer["data"][0]["probs"] - expected).max() < 1e-4
    assert refusal.status_code == 400 and "/classify" in refusal.text
