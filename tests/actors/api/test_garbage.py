import asyncio
import gc
import sys
import weakref

import pytest

from actors.api import garbage
from actors.api.memory import MemoryBudget
from tests.actors.in_process import in_a_loop

MB = 1 << 20


class Cycle:
    def __init__(self):
        self.itself = self


def old_garbage():
    """A reference to a cycle that only a full scan would free."""
    cycle = Cycle()
    gc.collect()
    return weakref.ref(cycle)


@pytest.fixture
def resident(monkeypatch):
    """The size of the process, as the collector sees it."""
    sizes = [1000 * MB]
    monkeypatch.setattr(garbage, "_resident_bytes", lambda: sizes[0])
    yield sizes
    garbage.allow_full_scans(True)


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="Its collector may be incremental.")
@in_a_loop
async def test_python_starts_no_full_scan_while_many_requests_are_open(resident):
    budget, usual = MemoryBudget(1 << 30), gc.get_threshold()
    collector = garbage.Collector(budget)
    budget.add(garbage.BUSY_BYTES)
    await collector.check()
    cycle = old_garbage()
    # Python's own rule is to scan when the old objects have grown by a quarter.
    kept = [[] for _ in range(500_000 + len(gc.get_objects()) // 3)]
    assert kept and cycle() is not None

    budget.add(-garbage.BUSY_BYTES)
    await collector.check()
    assert gc.get_threshold() == usual


@in_a_loop
async def test_a_busy_gateway_scans_only_for_growth_that_its_requests_do_not_explain(resident):
    budget = MemoryBudget(1 << 30)
    collector, cycle = garbage.Collector(budget), old_garbage()
    for change in 900 * MB, -500 * MB:
        budget.add(change)
        resident[0] = 1900 * MB
        await collector.check()
        assert cycle() is not None
    resident[0] += garbage.MOST_GARBAGE_BYTES + 1
    await collector.check()
    assert cycle() is None

    cycle = old_garbage()
    await collector.check()
    assert cycle() is not None


@in_a_loop
async def test_garbage_is_freed_when_a_peak_has_passed(resident):
    budget = MemoryBudget(1 << 30)
    collector, cycle = garbage.Collector(budget), old_garbage()
    budget.add(100 * MB)
    budget.add(-100 * MB)
    await collector.check()
    assert cycle() is None


@in_a_loop
async def test_young_objects_are_scanned_by_the_clock_however_few_they_are(resident):
    gc.collect()
    cycle = weakref.ref(Cycle())
    gc.disable()
    running = asyncio.create_task(garbage.Collector(MemoryBudget(1 << 30)).run())
    try:
        for _ in range(600):
            await asyncio.sleep(0.05)
            if cycle() is None:
                break
    finally:
        running.cancel()
        gc.enable()
    assert cycle() is None
