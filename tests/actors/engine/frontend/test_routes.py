"""Each of vLLM's routes is served, or is listed here with the reason that it is not."""

import httpx
import pytest
from vllm.config import ModelConfig
from vllm.entrypoints.launchers.app import build_app

from actors.config.settings import StartupError
from actors.engine import arguments
from actors.engine.tasks import require_tasks, tasks_of
from actors.gateway.catalog import MODEL_ROUTES
from actors.gateway.http import KEYLESS_ROUTES, VLLM_ROUTES
from benchmarks.harness.servers import EMBEDDER, RERANKER
from cluster.config import DEFAULT_MODEL

pytestmark = pytest.mark.engine

NOT_SERVED = {
    "A stored response would be on only one gateway.": {
        "/v1/responses/{response_id}",
        "/v1/responses/{response_id}/cancel",
    },
    "They are about one engine, and /cluster and /health are about all.": {
        "/load",
        "/health_generate",
        "/kv_event_sources",
    },
    "Replicas are added through the configuration.": {
        "/scale_elastic_ep",
        "/is_scaling_elastic_ep",
    },
    "SageMaker's headers can name a model other than the body's, or a session on one gateway.": {
        "/invocations"
    },
}


def routes_of(model, tasks):
    app = build_app(arguments.parse(model, []), tasks, ModelConfig(model))
    return set(app.openapi()["paths"])


def test_a_model_has_the_routes_that_vllm_gives_its_tasks():
    seen = set()
    for model, tasks, more in [
        (DEFAULT_MODEL, ("generate",), ()),
        (DEFAULT_MODEL, ("generate", "transcription"), ()),
        (EMBEDDER, ("embed",), ()),
        (RERANKER, ("classify",), ("score",)),
    ]:
        seen |= (stock := routes_of(model, tasks))
        ours = {p for p, needs in MODEL_ROUTES.items() if not needs or {*needs} & {*tasks, *more}}
        # vLLM has these two for every model, and answers 501 where they cannot work.
        assert ours ^ (stock & MODEL_ROUTES.keys()) <= {"/v1/decisions", "/v1/systemone"}
    assert seen - {*VLLM_ROUTES, *KEYLESS_ROUTES} == set().union(*NOT_SERVED.values())


def post(server, route, **body):
    return httpx.post(server.url + route, json=body, timeout=None)


def test_a_batch_of_chats_is_answered(server):
    chats = [[{"role": "user", "content": text}] for text in "abc"]
    answer = post(server, "/v1/chat/completions/batch", messages=chats, max_tokens=2).json()
    assert len(answer["choices"]) == 3 and answer["usage"]["completion_tokens"] == 6


@pytest.mark.parametrize(
    ("architecture", "fields", "cause"),
    [
        ("WhisperForConditionalGeneration", {"model_type": "whisper"}, "encoder-decoder"),
        ("BertForTokenClassification", {"model_type": "bert"}, "each token"),
        ("Qwen2ForRewardModel", {"model_type": "qwen2"}, "each token"),
    ],
)
def test_a_model_that_no_route_can_serve_is_refused_by_name(tmp_path, architecture, fields, cause):
    from transformers import AutoConfig

    AutoConfig.for_model(**fields, architectures=[architecture]).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=f"{tmp_path} cannot be served.*{cause}"):
        tasks_of(ModelConfig(str(tmp_path), skip_tokenizer_init=True))


def test_a_model_that_turns_out_to_lack_its_task_is_refused():
    require_tasks(model := ModelConfig(EMBEDDER), ["token_embed", "embed"])
    with pytest.raises(StartupError, match=r"cannot embed.*token_embed"):
        require_tasks(model, ["token_embed"])
