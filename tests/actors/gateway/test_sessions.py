import asyncio

import httpx
import pytest
from starlette.datastructures import Headers

from actors.api import responses
from actors.api.caller import CALLER
from actors.gateway.sessions import session_of
from tests.actors.gateway.support import http_app
from tests.actors.in_process import in_a_loop

CLIENTS = {
    "Claude Code": {"X-Claude-Code-Session-Id": "s"},
    "its sub-agent": {"X-Claude-Code-Session-Id": "s", "X-Claude-Code-Agent-Id": "a"},
    "Codex": {"session-id": "s", "thread-id": "t"},
    "its sub-agent's thread": {"session-id": "s", "thread-id": "u"},
    "opencode": {"x-session-affinity": "s", "x-session-id": "s"},
    "any other": {"X-Session-ID": "other"},
    "Dynamo": {"X-Dynamo-Session-ID": "s"},
}


def test_each_client_s_agents_have_a_session_of_their_own_in_each_tenant():
    named = {session_of(Headers(own), tenant) for own in CLIENTS.values() for tenant in "ab"}
    assert len(named - {0}) == 2 * len(CLIENTS)
    assert session_of(Headers({"X-Session-ID": " "}), "a") == 0


@pytest.mark.parametrize("deferred", [True, False])
@in_a_loop
async def test_a_stream_that_waits_for_a_seat_is_kept_alive_and_no_other(deferred, monkeypatch):
    monkeypatch.setattr(responses, "KEEP_ALIVE_S", 0.001)

    async def vllm(_scope, _receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        if deferred:
            CALLER.get().keep_alive()
        for _ in range(20):
            await asyncio.sleep(0.002)
        CALLER.get().admitted = True
        await send({"type": "http.response.body", "body": b"data: token\n\n"})

    async with httpx.AsyncClient(transport=httpx.ASGITransport(http_app(vllm))) as client:
        response = await client.post("http://gateway/v1/messages", json={"stream": True})
    *comments, last = filter(None, response.text.split("\n\n"))
    assert last == "data: token" and all(line.startswith(":") for line in comments)
    assert bool(comments) == deferred
