import asyncio

import pytest
from starlette.responses import Response

from actors.gateway.listener import Listener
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
