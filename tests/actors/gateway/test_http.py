import asyncio

import httpx
from starlette.responses import Response

from actors.gateway import http
from actors.gateway.access import Keyring
from actors.gateway.outcomes import Outcomes
from actors.settings import Limits


def test_a_large_body_waits_behind_another_and_a_small_one_does_not(monkeypatch):
    monkeypatch.setattr(http, "SPACING_CHECKS", 1e12)
    monkeypatch.setattr(http, "MOST_SPACING_S", 3600)
    limits = Limits(body_bytes=1 << 20, json_depth=8, prompts=1, n=1, open_requests=8)
    app = http.HttpApp(Response(), {}, Keyring([]), limits, Outcomes())

    async def knock():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:

            def post(tokens):
                return client.post("http://door/v1/completions", json={"prompt": [7] * tokens})

            assert (await post(http.LARGE_BODY_BYTES)).is_success
            second = asyncio.create_task(post(http.LARGE_BODY_BYTES))
            for _ in range(50):
                assert (await post(10)).is_success
                await asyncio.sleep(0)
            assert not second.done()
            second.cancel()

    asyncio.run(knock())
