"""The gateway's HTTP layer, in this process, over a stand-in for vLLM's application."""

import asyncio
import json

import httpx
import pytest
from starlette.responses import Response, StreamingResponse

from actors.api.caller import CALLER
from actors.api.errors import ApiError
from actors.api.memory import MemoryBudget
from actors.config.settings import ApiKey
from actors.gateway import http, turns
from tests.actors.gateway.support import http_app

KEY = {"Authorization": "Bearer s3cret"}


def client_of(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://gateway")


def call(method="POST", path="/v1/completions", vllm=None, headers=KEY, **options):
    async def request():
        app = http_app(vllm or Response(), [ApiKey(key="s3cret")], body_bytes=2_000_000)
        async with client_of(app) as client:
            return await client.request(method, path, headers=headers, **options)

    return asyncio.run(request())


def test_only_health_and_metrics_need_no_key():
    paths = ("/health", "/metrics", "/cluster", "/v1/models", "/nothing")
    open_paths = [path for path in paths if call("GET", path, headers={}).status_code != 401]
    assert open_paths == ["/health", "/metrics"]


@pytest.mark.parametrize(("path", "method"), http.VLLM_ROUTES.items())
def test_each_of_vllm_s_routes_takes_its_method_and_a_valid_key(path, method):
    assert call(method, path, json={}).status_code == 200
    guessed = call(method, path, headers={"Authorization": "Bearer guess"})
    assert guessed.status_code == (200 if path == "/version" else 401)
    assert call("DELETE", path).status_code == 405
    assert call("OPTIONS", path, headers={}).status_code == 200


@pytest.mark.parametrize(
    "path", ["/invocations", "/scale_elastic_ep", "/reset_prefix_cache", "/docs", "/v1/../load"]
)
def test_vllm_s_other_routes_are_not_there(path):
    assert call(path=path, json={}).status_code == 404


async def in_pieces():
    for _ in range(21):
        yield b" " * 100_000


@pytest.mark.parametrize(
    ("content", "status", "limit"),
    [
        (json.dumps({"prompt": "a" * 2_000_000}), 413, "body_bytes"),
        (in_pieces(), 413, "body_bytes"),
        ('{"a":' + "[" * 200 + "]" * 200 + "}", 400, "json_depth"),
        ("[" * 500_000, 400, "json_depth"),
        (json.dumps({"prompt": ["a"] * 1025}), 400, "(prompts)"),
        (json.dumps({"prompt": "a", "n": "129"}), 400, "(n)"),
        (json.dumps({"prompt": ["a"] * 1000, "n": 100}), 400, "open_requests"),
    ],
    ids=["declared", "chunked", "deep", "endless", "prompts", "n", "product"],
)
def test_past_a_limit_the_answer_names_it(content, status, limit):
    response = call(content=content)
    assert response.status_code == status
    assert limit in response.json()["error"]["message"]


@pytest.mark.parametrize("admitted", [False, True])
def test_an_error_is_a_status_before_admission_and_an_event_after_it(admitted):
    async def events():
        CALLER.get().admitted = admitted
        yield b"data: opening\n\n"
        CALLER.get().error = ApiError(429, "The queue is full.", retry_after_s=3)

    async def breaks_off(scope, receive, send):
        """As vLLM's Responses API does on an error."""
        await send({"type": "http.response.start", "status": 200, "headers": []})
        async for event in events():
            await send({"type": "http.response.body", "body": event, "more_body": True})

    response = call(vllm=breaks_off, json={})
    assert "The queue is full." in response.text
    if admitted:
        assert response.status_code == 200
        assert response.text.startswith("data: opening\n\nevent: error\n")
    else:
        assert (response.status_code, response.headers["Retry-After"]) == (429, "3")


def test_a_full_gateway_answers_429_until_a_stream_ends():
    async def scenario():
        opened, may_end = asyncio.Event(), asyncio.Event()

        async def events():
            opened.set()
            await may_end.wait()
            yield b""

        async def vllm(*asgi):
            await StreamingResponse(events())(*asgi)

        async with client_of(http_app(vllm, open_requests=4)) as client:
            first = asyncio.create_task(client.post("/v1/completions", json={"n": 4}))
            await opened.wait()
            refused = await client.post("/v1/completions", json={})
            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
            may_end.set()
            assert (await first).is_success
            assert (await client.post("/v1/completions", json={"n": 4})).is_success

    asyncio.run(scenario())


def test_a_large_body_waits_behind_another_and_a_small_one_does_not(monkeypatch):
    monkeypatch.setattr(turns, "SPACING_FACTOR", 1e6)

    async def scenario():
        async with client_of(http_app(Response())) as client:

            def post(tokens):
                return client.post("/v1/completions", json={"prompt": [7] * tokens})

            assert (await post(30_000)).is_success
            second = asyncio.create_task(post(30_000))
            for _ in range(50):
                assert (await post(10)).is_success
                await asyncio.sleep(0)
            assert not second.done()
            second.cancel()

    asyncio.run(scenario())


def test_bodies_share_one_memory_budget_and_give_it_back():
    async def scenario():
        memory, held, may_end = MemoryBudget(4 << 20), asyncio.Event(), asyncio.Event()

        async def vllm(*asgi):
            held.set()
            await may_end.wait()
            await Response()(*asgi)

        async with client_of(http_app(vllm, memory=memory)) as client:

            def post(size):
                return client.post("/v1/completions", json={"prompt": "a" * size})

            first = asyncio.create_task(post(700_000))
            await held.wait()
            refused = await post(700_000)
            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
            may_end.set()
            assert (await first).is_success and (await post(700_000)).is_success
            never = await post(2_000_000)
            assert never.status_code == 413 and "memory_bytes" in never.text
        assert memory.used_bytes == 0

    asyncio.run(scenario())


@pytest.mark.parametrize("drips", [False, True])
def test_an_upload_that_stops_or_only_drips_is_timed_out(drips):
    async def upload():
        yield b'{"prompt": "'
        for _ in range(3000):
            await asyncio.sleep(0.01 if drips else 30)
            yield b"a"

    async def scenario():
        async with client_of(http_app(Response(), upload_s=0.1)) as client:
            return await client.post("/v1/completions", content=upload())

    response = asyncio.run(scenario())
    assert response.status_code == 408 and "upload_s" in response.text


def test_a_keep_alive_comment_reaches_the_client_while_its_request_is_queued():
    async def queued(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True})
        CALLER.get().error = ApiError(429, "It waited too long.")

    response = call(vllm=queued, json={})
    assert (
        response.text.startswith(": keep-alive\n\nevent: error\n") and "too long" in response.text
    )
