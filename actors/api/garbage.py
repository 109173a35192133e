"""Decides when a gateway scans for garbage, and gives freed memory back.

A scan stops every stream. A full one takes about 0.2 ms for each open request. Python would start
one each time the heap grew by a quarter, which under overload means pauses of seconds that find
nothing. It times its scans of young objects by their number, where a prompt is one list of up to a
million tokens, so they too would grow long enough to break a gap.
"""

import asyncio
import ctypes
import gc

import psutil

from actors.api.memory import MemoryBudget

# Young objects are scanned this often, so that each scan meets only a few prompts.
YOUNG_SCANS_PER_S = 10
# While requests hold this much, as about 200 do, Python starts no full scan of its own.
BUSY_BYTES = 16 << 20
# A scan is made all the same once the process has grown by this much more than its requests did.
MOST_GARBAGE_BYTES = 256 << 20
# After a peak of at least this size, freed memory goes back to the system.
WORTH_RETURNING_BYTES = 32 << 20

_USUAL_THRESHOLDS = gc.get_threshold()


def allow_full_scans(allowed: bool) -> None:
    """Python's scans of young objects go on either way."""
    young, middle, old = _USUAL_THRESHOLDS
    gc.set_threshold(young, middle, old if allowed else 2**31 - 1)


class Collector:
    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self._uncharged_bytes = _resident_bytes() - budget.own_bytes
        """What the process held after the last scan, beyond its requests' charges."""

    async def run(self) -> None:
        while True:
            for _ in range(YOUNG_SCANS_PER_S):
                await asyncio.sleep(1 / YOUNG_SCANS_PER_S)
                gc.collect(1)
            await self.check()

    async def check(self) -> None:
        budget = self._budget
        allow_full_scans(budget.own_bytes < BUSY_BYTES)
        peak_has_passed = budget.peak_bytes > WORTH_RETURNING_BYTES + 8 * budget.own_bytes
        unexplained_bytes = _resident_bytes() - self._uncharged_bytes - budget.peak_bytes
        if peak_has_passed or unexplained_bytes > MOST_GARBAGE_BYTES:
            gc.collect()
            # The C library would keep a peak's memory for the life of the process.
            await asyncio.to_thread(ctypes.CDLL(None).malloc_trim, 0)
            budget.peak_bytes = budget.own_bytes
            self._uncharged_bytes = _resident_bytes() - budget.own_bytes


def _resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)
