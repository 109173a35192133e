import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import numpy as np
import openai
import psutil
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from benchmarks.harness.servers import EMBEDDER, RERANKER, wait_for
from tests.cluster.models.conftest import MANUAL
from tests.lora import TOLERANCE

pytestmark = pytest.mark.engine

TEXTS = ["A cat sat.", "Paris is the capital of France. " * 20, "Refunds take five days.", "é"]
# Longer than a span of the prefix index, and the same for every adapter.
PROMPT = list(range(1000, 1140))


def engines(server, model):
    return {r["engine_pid"] for r in server.cluster()["replicas"] if r["model"] == model}


def complete(client, model, length=6, prompt=PROMPT, **options):
    """Seeded, because after a rare token the model magnifies rounding past the tolerance."""
    extra = {"ignore_eos": True, "return_token_ids": True, "seed": 0}
    return client.completions.create(
        model=model, prompt=prompt, max_tokens=length, logprobs=0, extra_body=extra, **options
    )


def error_of(reference, seed, completion):
    choice = completion.choices[0]
    return reference.error(seed, PROMPT, choice.token_ids, choice.logprobs.token_logprobs)


def test_the_manual_s_retrieval_example(server):
    program = re.search(r"```python\n(.*?)```", MANUAL, re.S)[1]
    program = program.replace("http://localhost:8000", server.url)
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.startswith("Source: Refunds") and len(printed.splitlines()) > 1


def test_the_name_chooses_and_a_wrong_one_is_explained(client, server):
    listed = {card.id: card.parent for card in client.models.list()}
    assert {
        "chat": None,
        "embed": None,
        "rerank": None,
        "support": "chat",
    }.items() <= listed.items()
    assert "missing" not in listed and client.models.retrieve("two").root.endswith("/two")
    with pytest.raises(openai.NotFoundError):
        complete(client, "other")
    with pytest.raises(openai.BadRequestError, match="does not serve /v1/completions"):
        complete(client, "embed")


def test_embeddings_are_sentence_transformers_and_are_accounted_for(client, server):
    response = client.embeddings.create(model="embed", input=TEXTS)
    expected = SentenceTransformer(EMBEDDER, device="cpu").encode(TEXTS)
    assert np.abs([item.embedding for item in response.data] - expected).max() < 1e-4
    assert server.metric("paceline_requests_total", model="embed", outcome="failed") == 0
    assert server.metric("paceline_tenant_tokens_total", model="embed", kind="prompt") > 100
    wait_for(lambda: f'"id":"{response.id}","model":"embed"' in (server.folder / "log").read_text())
    for name in "embed", "chat":
        assert server.metric("vllm:prompt_tokens_total", model=name) > 0


def test_each_model_s_requests_join_their_clients_traces(client, collector):
    traces, parent = {"chat": "a" * 32, "embed": "b" * 32}, "c" * 16
    headers = {name: {"traceparent": f"00-{trace}-{parent}-01"} for name, trace in traces.items()}
    responses = {
        "chat": complete(client, "chat", prompt="secret", extra_headers=headers["chat"]),
        "embed": client.embeddings.create(
            model="embed", input="secret", extra_headers=headers["embed"]
        ),
    }
    for name, response in responses.items():
        (span,) = wait_for(partial(collector.spans, "paceline_request", traces[name]))
        fields = {field.key: field.value for field in span.attributes}
        assert span.parent_span_id.hex() == parent and "secret" not in str(span)
        assert fields["paceline.id"].string_value == response.id
        assert fields["paceline.model"].string_value == name
        assert fields["paceline.prompt_tokens"].int_value == response.usage.prompt_tokens


def test_adapters_in_one_batch_give_peft_s_logprobs(client, reference):
    """There are more adapters than a replica has slots, and they share their prompt."""
    seeds = {"chat": 0, "support": 1, "two": 2, "three": 3}
    with ThreadPoolExecutor(12) as pool:
        completions = list(pool.map(partial(complete, client, temperature=0), [*seeds] * 3))
    for seed, completion in zip([*seeds.values()] * 3, completions, strict=True):
        assert error_of(reference, seed, completion) < TOLERANCE
    # A wrong adapter would be noticed. How far it is off depends on the tokens, hence greedy ones.
    assert error_of(reference, 1, completions[2]) > 100 * TOLERANCE


def test_a_bad_adapter_is_named_and_counted_and_harms_no_engine(client, server, reference):
    before = engines(server, "chat")
    for name in "missing", "corrupt", "unused":
        with pytest.raises(openai.BadRequestError, match=f"The adapter {name} cannot be loaded"):
            complete(client, name, n=3)
    # Both gateways find the first two. One has heard of the third from an engine.
    assert server.metric("paceline_adapters", model="chat", state="broken") == 5
    assert server.metric("vllm:lora_requests_info", model="chat", max_lora="2") > 0
    assert error_of(reference, 2, complete(client, "two")) < TOLERANCE
    assert engines(server, "chat") == before


def test_adapters_change_with_the_file_and_nothing_restarts(client, server, reference):
    def pids():
        cluster = server.cluster()
        return {gateway["pid"] for gateway in cluster["gateways"]} | engines(server, "chat")

    before, adapters = pids(), server.config["models"]["chat"]["adapters"]
    adapters["three"] = adapters["new"] = reference.save(5, server.folder / "five")
    del adapters["corrupt"]
    server.file.write_text(json.dumps(server.config))
    wait_for(lambda: all(server.get("/v1/models/new").is_success for _ in range(20)))
    for name in "three", "new":
        assert error_of(reference, 5, complete(client, name)) < TOLERANCE
    assert server.get("/v1/models/corrupt").status_code == 404 and pids() == before


def test_a_stream_that_outgrows_a_small_replica_carries_on_on_a_large_one(client, reference):
    prompts = [list(range(start, start + 250)) for start in (2000, 3000, 4000, 5000)]
    for prompt, choice in zip(prompts, complete(client, "chat", 12, prompts).choices, strict=True):
        assert len(choice.token_ids) == 12
        assert (
            reference.error(0, prompt, choice.token_ids, choice.logprobs.token_logprobs) < TOLERANCE
        )


def test_a_model_at_zero_is_woken_and_scores_as_sentence_transformers(server):
    wait_for(lambda: not engines(server, "rerank"), 200)
    assert server.get("/health").is_success

    def post(path, **body):
        return httpx.post(server.url + path, json=body | {"model": "rerank"}, timeout=300).json()

    expected = CrossEncoder(RERANKER, device="cpu").predict([("Where?", text) for text in TEXTS])
    scores = [
        item["score"] for item in post("/v1/score", queries="Where?", documents=TEXTS)["data"]
    ]
    assert np.abs(scores - expected).max() < 1e-4
    ranked = post("/v1/rerank", query="Where?", documents=TEXTS)["results"]
    assert [result["index"] for result in ranked] == list(np.argsort(-expected))


def test_an_adapter_s_stream_survives_its_worker(client, server, reference):
    tokens, logprobs = [], []
    for chunk in complete(client, "support", 100, stream=True):
        if not tokens:
            replicas = wait_for(lambda: [r for r in server.cluster()["replicas"] if r["running"]])
            psutil.Process(replicas[0]["pid"]).kill()
        tokens += chunk.choices[0].token_ids
        logprobs += chunk.choices[0].logprobs.token_logprobs
    assert len(tokens) == 100 and server.metric("paceline_failovers_total", model="chat") == 1
    assert reference.error(1, PROMPT, tokens, logprobs) < TOLERANCE
    assert server.metric("paceline_steady_decode_hits_total", model="chat") > 0
