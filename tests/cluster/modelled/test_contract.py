"""Fuzzes each route with requests made from vLLM's own OpenAPI schema."""

import httpx
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings

from actors.gateway.catalog import MODEL_ROUTES
from cluster.config import DEFAULT_MODEL

pytestmark = pytest.mark.engine

CHAT = [{"role": "user", "content": "Hello"}]
# For each route, a body that must be answered.
GOOD = {
    "/v1/chat/completions": {"messages": CHAT},
    "/v1/chat/completions/batch": {"messages": [CHAT]},
    "/v1/completions": {"prompt": "Hello"},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": CHAT},
    "/v1/messages/count_tokens": {"messages": CHAT},
    "/generative_scoring": {"query": "Hello", "items": ["a"], "label_token_ids": [5]},
    "/tokenize": {"prompt": "Hello"},
    "/detokenize": {"tokens": [5]},
}
# The test's model has no architecture that vLLM makes decisions with, so they would get a 501.
DECISIONS = {"/v1/decisions", "/v1/systemone"}
POST_ROUTES = [
    path
    for path, tasks in MODEL_ROUTES.items()
    if (not tasks or "generate" in tasks) and path not in DECISIONS
]


@pytest.fixture(scope="module")
def schema():
    from vllm.entrypoints.launchers.app import build_app

    from actors.engine import arguments

    app = build_app(arguments.parse(DEFAULT_MODEL, []), ("generate",))
    return schemathesis.openapi.from_dict(app.openapi())


@pytest.mark.parametrize("path", POST_ROUTES)
def test_good_requests_are_answered_and_none_gets_a_500_or_harms_an_actor(
    server, schema, path, request
):
    def pids():
        cluster = server.cluster()
        return {actor["pid"] for actor in (*cluster["gateways"], *cluster["replicas"])}

    @given(case=schema[path]["POST"].as_strategy())
    @settings(
        max_examples=request.config.getoption("--fuzz"),
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    def send(case):
        body = case.body if isinstance(case.body, dict) else {}
        post(body)
        # Few whole bodies are valid, so some of the fields are also tried alone in a good one.
        for name in sorted(body.keys() - GOOD[path].keys())[:3]:
            post(GOOD[path] | {name: body[name]})

    def post(body):
        # Otherwise nearly all would stop at the model's name, or never end.
        body = body | {"model": DEFAULT_MODEL, "max_tokens": 3, "max_output_tokens": 3}
        body.pop("max_completion_tokens", None)
        response = client.post(path, json=body)
        assert response.status_code < 500, (body, response.text)
        return response

    before = pids()
    headers = {"Authorization": f"Bearer {server.api_key}"}
    with httpx.Client(base_url=server.url, headers=headers, timeout=60) as client:
        assert post(GOOD[path]).status_code == 200
        send()
        assert post(GOOD[path]).status_code == 200
    assert pids() == before
