"""Fuzzes each route with requests made from vLLM's own OpenAPI schema."""

import httpx
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings

from actors.gateway.catalog import MODEL_ROUTES
from cluster.config import DEFAULT_MODEL

pytestmark = pytest.mark.engine

POST_ROUTES = [path for path, tasks in MODEL_ROUTES.items() if tasks in ((), ("generate",))]


@pytest.fixture(scope="module")
def schema():
    from vllm.entrypoints.launchers.app import build_app

    from actors.engine import arguments

    app = build_app(arguments.parse(DEFAULT_MODEL, []), ("generate",))
    return schemathesis.openapi.from_dict(app.openapi())


@pytest.mark.parametrize("path", POST_ROUTES)
def test_no_request_gets_a_500_or_harms_an_actor(server, schema, path, request):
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
        # Otherwise nearly all would stop at the model's name, or never end.
        body |= {"model": DEFAULT_MODEL, "max_tokens": 3, "max_output_tokens": 3}
        body.pop("max_completion_tokens", None)
        response = client.post(path, json=body)
        assert response.status_code < 500, (body, response.text)

    before = pids()
    headers = {"Authorization": f"Bearer {server.api_key}"}
    with httpx.Client(base_url=server.url, headers=headers, timeout=60) as client:
        send()
    assert pids() == before
