import asyncio

import pytest
from prometheus_client import CollectorRegistry
from starlette.responses import Response

from actors.gateway.accounts import Accounts
from actors.gateway.catalog import Catalog, Destination
from scheduler.targets import Targets
from tests.actors.gateway.support import http_app
from tests.actors.gateway.test_http import client_of


def model(name, *tasks, app=None):
    app = app or Response(name)
    return Destination([name], tasks, app, app, Accounts(name, [], CollectorRegistry()), Targets)


@pytest.mark.parametrize(
    ("path", "options", "status", "text"),
    [
        ("/v1/completions", {"json": {"model": "b"}}, 200, "b"),
        ("/v1/completions", {"json": {"model": "tuned"}}, 200, "a"),
        ("/v1/embeddings", {"json": {}}, 200, "e"),
        ("/v1/audio/transcriptions", {"data": {"model": "b"}, "files": {"file": b"x"}}, 200, "b"),
        ("/v1/completions", {"json": {}}, 400, "a, b"),
        ("/v1/completions", {"json": {"model": "lost"}}, 400, "no folder"),
        ("/v1/embeddings", {"json": {"model": "a"}}, 400, "does not serve"),
        ("/v1/completions", {"json": {"model": "c"}}, 404, "does not exist"),
    ],
)
def test_a_request_goes_to_its_model(path, options, status, text):
    a, b = model("a", "generate"), model("b", "generate", "transcription")
    a.adapters = {"tuned": None, "lost": "There is no folder."}
    app = http_app(Response(), catalog=Catalog(a, b, model("e", "embed")))
    response = asyncio.run(client_of(app).post(path, **options))
    assert response.status_code == status and text in response.text


def test_a_model_that_is_broken_or_overloaded_leaves_the_others_served():
    async def scenario():
        async def stuck(*_):
            await asyncio.Event().wait()

        catalog = Catalog(model("full", "generate", app=stuck), model("idle", "generate"))
        catalog.broken["broken"] = "It has no config.json."
        async with client_of(http_app(Response(), catalog=catalog, open_requests=20)) as client:

            def post(name):
                return asyncio.create_task(client.post("/v1/completions", json={"model": name}))

            flood = [post("full") for _ in range(30)]
            assert (await flood[-1]).status_code == 429
            assert (await post("idle")).is_success
            assert "config.json" in (await post("broken")).text

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("name", "status", "text"),
    [
        ("embed", 404, "`embed` does not exist"),
        ("chat", 400, "Use /v1/chat/completions"),
        ("new", 503, "being added"),
    ],
)
def test_with_one_model_the_name_is_judged_before_the_route(name, status, text):
    (chat := model("chat", "generate")).known_elsewhere = {"chat", "new"}
    client = client_of(http_app(Response(), catalog=Catalog(chat)))
    response = asyncio.run(client.post("/v1/embeddings", json={"model": name}))
    assert response.status_code == status and text in response.text


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/responses", {"background": True}, 400),
        ("/v1/responses", {"background": True, "store": False}, 400),
        ("/v1/responses", {"previous_response_id": "resp_1"}, 404),
        ("/v1/responses/resp_1/cancel", {}, 404),
        ("/v1/responses", {"background": False, "previous_response_id": None}, 200),
        ("/v1/completions", {"background": True}, 200),
    ],
)
def test_a_request_that_needs_stored_responses_is_told_that_there_are_none(path, body, status):
    response = asyncio.run(client_of(http_app(Response())).post(path, json=body))
    assert response.status_code == status
    assert status == 200 or "Paceline does not store responses" in response.text
