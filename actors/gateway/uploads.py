"""Receives a request's body within the limits, at a pace that leaves the loop to the streams."""

import asyncio
import time

from starlette.datastructures import Headers
from starlette.types import Receive

from actors.api.errors import ApiError
from actors.api.memory import MemoryAccount
from actors.gateway.asked import Asked, check_body
from actors.gateway.bodies import Body, too_large

# A piece of this size takes at most about 3 ms to scan.
PIECE_BYTES = 1 << 16
# After `upload_s`, a body must have come at this average speed.
SLOWEST_BYTES_PER_S = 10_000


async def read_body(
    body: Body, headers: Headers, receive: Receive, memory: MemoryAccount, turns: asyncio.Lock
) -> Asked | None:
    """Fills and checks `body`, and charges `memory` as it goes. None if the client went away.

    Large bodies take `turns`, so that the loop scans one piece at a time however many are coming.
    """
    declared, limits = headers.get("content-length", ""), body.limits
    if declared.isdecimal() and int(declared[:20]) > limits.body_bytes:
        raise too_large(limits)
    now_s = asyncio.get_running_loop().time
    began_s = now_s()
    while True:
        behind_s = began_s + body.size / SLOWEST_BYTES_PER_S
        try:
            async with asyncio.timeout_at(min(now_s(), behind_s) + limits.upload_s):
                message = await receive()
        except TimeoutError:
            raise ApiError(
                408,
                f"The body stalled or fell behind for {limits.upload_s:g} s (upload_s).",
                headers={"Connection": "close"},
            ) from None
        if message["type"] != "http.request":
            return None
        data = message.get("body", b"")
        for start in range(0, len(data), PIECE_BYTES):
            charged = body.memory_bytes
            if body.size + len(data) > PIECE_BYTES:
                async with turns:
                    await asyncio.sleep(0)
            body.add(data[start : start + PIECE_BYTES])
            memory.charge(body.memory_bytes - charged, "its body")
        if not message.get("more_body"):
            break
    if body.size <= PIECE_BYTES:
        return check_body(body)
    async with turns:
        # A token takes several turns of the loop to deliver, so a long one is followed by a rest.
        began_s = time.perf_counter()
        asked = check_body(body)
        await asyncio.sleep(time.perf_counter() - began_s)
    return asked
