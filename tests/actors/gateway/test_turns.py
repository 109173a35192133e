import asyncio
import itertools

import pytest

from actors.api.caller import Caller
from actors.api.errors import ApiError
from actors.gateway import turns
from scheduler.tuning import TUNING
from tests.actors.in_process import in_a_loop

SMALL_AND_LARGE = pytest.mark.parametrize("loop_s", [0, turns.SPACED_FROM_S])


@pytest.fixture
def clock_ms(monkeypatch):
    now_ms = [0.0]
    monkeypatch.setattr(turns, "now_ms", lambda: now_ms[0])
    return now_ms


async def burst(callers, loop_s=0):
    """Their waits, once all have joined the line."""
    gateway = turns.Turns()
    waits = [asyncio.create_task(gateway.wait(caller, loop_s)) for caller in callers]
    await asyncio.sleep(0)
    return waits


@pytest.mark.parametrize(("idle_pass_s", "passes"), [(1e9, 1), (0, turns.MOST_PASSES)])
@in_a_loop
async def test_a_burst_leaves_a_busy_loop_several_passes_between_requests(
    monkeypatch, idle_pass_s, passes
):
    monkeypatch.setattr(turns, "IDLE_PASS_S", idle_pass_s)

    waits, read = await burst([Caller() for _ in range(10)]), []
    for _ in range(200):
        read.append(sum(wait.done() for wait in waits))
        await asyncio.sleep(0)
    firsts = [read.index(count) for count in range(2, 11)]
    assert {b - a for a, b in itertools.pairwise(firsts)} == {passes}


@SMALL_AND_LARGE
@in_a_loop
async def test_one_tenant_s_flood_does_not_go_before_another_s_request(clock_ms, loop_s):
    waits = await burst([*(Caller(tenant="flood") for _ in range(20)), Caller()], loop_s)
    read = []
    for wait in waits:
        wait.add_done_callback(read.append)
    await asyncio.wait_for(asyncio.gather(*waits), 60)
    assert read.index(waits[-1]) == 2


@SMALL_AND_LARGE
@in_a_loop
async def test_the_wait_is_counted_and_one_that_leaves_holds_up_nobody(clock_ms, loop_s):
    first, leaving, last = callers = Caller(), Caller(), Caller()
    waits = await burst(callers, loop_s)
    clock_ms[0] = 40.0
    waits.pop(1).cancel()
    await asyncio.wait_for(asyncio.gather(*waits), 60)
    assert (first.unread_ms, leaving.unread_ms, last.unread_ms) == (0, 0, 40)


@SMALL_AND_LARGE
@in_a_loop
async def test_a_request_that_is_never_read_is_told_to_try_again(clock_ms, loop_s):
    _, waiting = await burst([Caller(), Caller()], loop_s)
    clock_ms[0] = TUNING.intake_wait_ms + 1
    with pytest.raises(ApiError, match="more requests than it can read") as refusal:
        await waiting
    assert (refusal.value.status, refusal.value.retry_after_s) == (429, 1)
