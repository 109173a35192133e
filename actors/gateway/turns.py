"""Passes new requests to vLLM one at a time, when the event loop has nothing else to do.

Reading a request is most of a gateway's work. Done as they come, a burst would stall every stream,
and a flood would wait in the kernel's backlog, where nothing counts its time or can reorder it.
"""

import asyncio
import time

from actors.api.caller import Caller
from actors.api.errors import ApiError
from actors.common.clock import now_ms
from scheduler.gateway.intake import Intake

# A pass of the loop that is shorter than this has found nothing to do.
IDLE_PASS_S = 0.0002
# A loop that is never idle still reads a request in this many passes. uvloop accepts one connection
# in each, so the backlog stays empty up to this many times the rate that it can read.
MOST_PASSES = 8
# Requests that take vLLM this long to read also go twice that time apart. Their work is spread
# over several passes, between which the loop looks idle.
SPACED_FROM_S = 0.003
SPACING_FACTOR = 2


class Turns:
    def __init__(self) -> None:
        self._intake: Intake[asyncio.Future[bool]] = Intake()
        self._calling: asyncio.Task[None] | None = None
        self._spaced = asyncio.Lock()
        self._next_spaced_s = 0.0

    async def wait(self, caller: Caller, loop_s: float) -> None:
        """Returns when vLLM may have a request that will keep the loop for about `loop_s`."""
        arrived_ms = now_ms()
        if loop_s >= SPACED_FROM_S:
            async with self._spaced:
                await asyncio.sleep(self._next_spaced_s - time.monotonic())
                self._next_spaced_s = time.monotonic() + SPACING_FACTOR * loop_s
        if self._calling is None or self._calling.done():
            self._calling = asyncio.create_task(self._call())
        else:
            turn = asyncio.get_running_loop().create_future()
            self._intake.add((caller.tenant, caller.service_class), turn, arrived_ms)
            if not await turn:
                message = "This gateway gets more requests than it can read. Try again later."
                raise ApiError(429, message, retry_after_s=1)
        caller.unread_ms = now_ms() - arrived_ms

    async def _call(self) -> None:
        await _idle_pass()
        while self._intake:
            turn, is_read = self._intake.take(now_ms())
            if not turn.cancelled():
                turn.set_result(is_read)
                if is_read:
                    await _idle_pass()


async def _idle_pass() -> None:
    for _ in range(MOST_PASSES):
        began_s = time.perf_counter()
        await asyncio.sleep(0)
        if time.perf_counter() - began_s < IDLE_PASS_S:
            return
