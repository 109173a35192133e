import asyncio
import os
import socket

import httpx
import pytest
from starlette.requests import Request
from starlette.responses import Response

from actors.api.listener import Listener, bind
from benchmarks.harness.servers import free_port
from tests.actors.in_process import in_a_loop


@pytest.mark.parametrize(
    "sent",
    [b"", b"GET / HTTP/1.1\r\nHo", b"PUT / HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n1"],
)
@in_a_loop
async def test_a_connection_that_stops_half_way_is_closed(sent):
    listener = Listener(Response(), "127.0.0.1", port := free_port(), 1, timeout_keep_alive=0.1)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(sent)
    async with asyncio.timeout(30):
        await reader.read()
    assert reader.at_eof()
    writer.close()
    await listener.close()


@in_a_loop
async def test_uploads_that_take_turns_arrive_whole_and_in_order():
    async def echo(scope, receive, send):
        await Response(await Request(scope, receive).body())(scope, receive, send)

    listener = Listener(echo, "127.0.0.1", port := free_port(), 1)
    bodies = [os.urandom(1 << 20) for _ in range(20)]
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
        answers = await asyncio.gather(*(client.post("/", content=b, timeout=60) for b in bodies))
    assert [answer.content for answer in answers] == bodies
    await listener.close()


@in_a_loop
async def test_a_client_is_told_to_leave_a_connection_that_is_old():
    listener = Listener(Response(), "127.0.0.1", port := free_port(), 1)
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
        assert "connection" not in (await client.get("/")).headers
        listener.limit_age_of_connections(0)
        assert (await client.get("/")).headers["connection"] == "close"
    await listener.close()


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_the_ipv6_wildcard_takes_both_families(monkeypatch):
    """No test may listen on every address, so the socket is looked at before it is bound."""
    only_ipv6 = []

    def note(self, _address):
        only_ipv6.append(self.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY))

    monkeypatch.setattr(socket.socket, "bind", note)
    monkeypatch.setattr(socket.socket, "listen", lambda *_: None)
    bind("::", 8000, shared=True).close()
    assert only_ipv6 == [0]


@pytest.mark.parametrize("streams", [False, True])
@in_a_loop
async def test_a_request_that_outlasts_the_drain_gets_a_503_or_a_broken_stream(streams):
    arrived, ended = asyncio.Event(), asyncio.Event()

    async def endless(scope, receive, send):
        if streams:
            await send({"type": "http.response.start", "status": 200})
        arrived.set()
        try:
            await asyncio.Future()
        finally:
            await asyncio.sleep(0.01)
            ended.set()

    listener = Listener(endless, "127.0.0.1", port := free_port(), 0)
    async with httpx.AsyncClient(trust_env=False, timeout=30) as client:
        asking = asyncio.create_task(client.get(f"http://127.0.0.1:{port}"))
        await arrived.wait()
        await listener.close()
        assert ended.is_set()
        if streams:
            with pytest.raises(httpx.RemoteProtocolError):
                await asking
        else:
            response = await asking
            assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
            assert "Send it again" in response.json()["error"]["message"]
