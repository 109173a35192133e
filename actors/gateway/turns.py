"""Passes new requests to vLLM one at a time, when the event loop has nothing else to do.

Reading a request is most of a gateway's work. Done as they come, a burst would stall every stream,
and a flood would wait in the kernel's backlog, where nothing counts its time or can reorder it.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial

from actors.api.caller import Caller
from actors.api.errors import ApiError
from actors.common.clock import now_ms
from scheduler.gateway.intake import Intake

# A pass of the loop that is shorter than this has found nothing to do.
IDLE_PASS_S = 0.0002
# A loop that is never idle still reads a request in this many passes. uvloop accepts one connection
# in each, so the backlog stays empty up to this many times the rate that it can read.
MOST_PASSES = 8
# Requests that take vLLM this long to read go twice that time apart. Their work is spread
# over several passes, between which the loop looks idle.
SPACED_FROM_S = 0.003
SPACING_FACTOR = 2

Pause = Callable[[], Awaitable[None]]


class Turns:
    """Large requests have a gate of their own, so that their spacing holds up no small one."""

    def __init__(self) -> None:
        self._small, self._large = _Gate(), _Gate()

    async def wait(self, caller: Caller, loop_s: float) -> None:
        """Returns when vLLM may have a request that will keep the loop for about `loop_s`."""
        if loop_s < SPACED_FROM_S:
            await self._small.wait(caller, _idle_pass)
        else:
            await self._large.wait(caller, partial(_spacing, loop_s))


class _Gate:
    """Lets requests through in the intake's order, and waits out the pause of each after it."""

    def __init__(self) -> None:
        self._intake: Intake[tuple[asyncio.Future[bool], Pause]] = Intake()
        self._calling: asyncio.Task[None] | None = None

    async def wait(self, caller: Caller, pause: Pause) -> None:
        if self._calling is None or self._calling.done():
            self._calling = asyncio.create_task(self._call(pause))
            return
        turn, arrived_ms = asyncio.get_running_loop().create_future(), now_ms()
        self._intake.add((caller.tenant, caller.service_class), (turn, pause), arrived_ms)
        if not await turn:
            message = "This gateway gets more requests than it can read. Try again later."
            raise ApiError(429, message, retry_after_s=1)
        caller.unread_ms = now_ms() - arrived_ms

    async def _call(self, first_pause: Pause) -> None:
        await first_pause()
        while self._intake:
            (turn, pause), is_read = self._intake.take(now_ms())
            if not turn.cancelled():
                turn.set_result(is_read)
                if is_read:
                    await pause()


async def _spacing(loop_s: float) -> None:
    await asyncio.sleep(SPACING_FACTOR * loop_s)
    await _idle_pass()


async def _idle_pass() -> None:
    for _ in range(MOST_PASSES):
        began_s = time.perf_counter()
        await asyncio.sleep(0)
        if time.perf_counter() - began_s < IDLE_PASS_S:
            return
