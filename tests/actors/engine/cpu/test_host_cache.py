"""Real bytes through a host cache: tiny seeded models, with transformers as the reference."""

import httpx
import pytest
import torch
import transformers as hf

from actors.common.messages import Run
from tests.actors.engine.cpu.test_engine import SIZES, save
from tests.actors.engine.harness import prompt
from tests.actors.engine.local import local_server

pytestmark = pytest.mark.engine

LONG = SIZES | {"max_position_embeddings": 1024}
WINDOWS = {"sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "full": lambda: hf.LlamaConfig(**LONG),
    "hybrid": lambda: hf.Gemma3TextConfig(**LONG, **WINDOWS, query_pre_attn_scalar=32),
}


@pytest.fixture(scope="module", params=CONFIGS)
def served(request, tmp_path_factory):
    model = save(CONFIGS[request.param](), folder := tmp_path_factory.mktemp("model"))
    flags = "--dtype", "float32", "--num-gpu-blocks-override", "160"
    with local_server(*flags, model=str(folder), host_cache_bytes=64 << 20) as server:
        server.model = model
        yield server


def complete(server, tokens, key="search"):
    body = {"prompt": tokens, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    response = httpx.post(
        f"{server.keyed_url}/v1/completions",
        json=body | {"logprobs": 0, "return_token_ids": True},
        headers={"Authorization": f"Bearer {key}"},
        timeout=120,
        trust_env=False,
    )
    return response.raise_for_status().json()


def evict_from_the_device(server, seed):
    for filler in range(6):
        complete(server, prompt(f"{seed}-{filler}", 900))


def check(server, tokens, answer):
    (choice,) = answer["choices"]
    with torch.no_grad():
        logits = server.model(torch.tensor([tokens + choice["token_ids"][:-1]])).logits[0]
    best = logits[len(tokens) - 1 :].log_softmax(-1).max(-1)
    assert choice["token_ids"] == best.indices.tolist()
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(best.values.tolist(), abs=1e-3)


def cached(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_an_evicted_context_is_loaded_and_gives_the_same_tokens(served):
    complete(served, context := prompt(1, 800))
    evict_from_the_device(served, 1)
    before, longer = served.tally.host_hit_tokens, context + prompt(2, 50)
    answer = complete(served, longer)
    assert cached(answer) == served.tally.host_hit_tokens - before == 768
    check(served, longer, answer)


def test_wrong_bytes_in_the_host_cache_would_be_noticed(served, monkeypatch):
    complete(served, context := prompt(3, 800))
    evict_from_the_device(served, 3)
    monkeypatch.setattr("actors.engine.cpu.copies.ctypes.memmove", lambda *_: None)
    with pytest.raises(AssertionError):
        check(served, context, complete(served, context))


def test_a_stream_that_fails_over_onto_a_loaded_context_goes_on_with_the_same_tokens(served):
    whole = complete(served, context := prompt(4, 800))["choices"][0]["token_ids"]
    evict_from_the_device(served, 4)
    post, before = served.line._post, served.tally.prefill_tokens

    def with_delivered(message):
        if isinstance(message, Run):
            message.delivered = whole[:3]
        post(message)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(served.line, "_post", with_delivered)
        rest = complete(served, context)["choices"][0]["token_ids"]
    assert rest == whole[3:] and served.tally.prefill_tokens - before == 803 - 768


def test_tenants_share_nothing_through_it_unless_they_share_a_scope(served):
    complete(served, context := prompt(5, 800), "mail")
    evict_from_the_device(served, 5)
    assert cached(complete(served, context, "ads")) == 0
    assert cached(complete(served, context, "maps")) == 768
