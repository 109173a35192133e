"""Real processes are killed or stopped. The last test ends the cluster."""

import asyncio
import os
import signal

import openai
import psutil
import pytest

from benchmarks.harness.client import ClientStream, connect
from cluster.config import DEFAULT_MODEL
from tests.cluster.modelled.setup import FATAL, HANGING
from tests.streams import assert_whole, fresh, start, until

pytestmark = pytest.mark.engine


def replica_ids(server):
    return {replica["id"] for replica in server.cluster()["replicas"]}


def during_streams(server, disturb, length=200):
    """Calls `disturb` while every replica has streams, which must then all end whole."""

    async def scenario():
        async with connect(server.url, server.api_key) as session:
            streams = [fresh(100, length) for _ in range(16)]
            running = start(streams, session)
            await until(lambda: all(len(stream.tokens) > 5 for stream in streams))
            await disturb(session, streams)
            assert_whole(await running)

    asyncio.run(scenario())


async def endless_streams_on_both_gateways(server, session):
    """Gives the 32 streams, their task, a gateway to kill, and how many the other one holds."""
    streams = [fresh(100, 50_000) for _ in range(32)]
    running = start(streams, session)
    await until(lambda: all(stream.tokens for stream in streams))
    victim, survivor = server.cluster()["gateways"]
    kept = server.metric("paceline_open_streams", gateway=survivor["id"])
    assert 0 < kept < 32
    return streams, running, victim, kept


def test_a_worker_dies_with_requests_placed_in_prefill_and_in_decode(server):
    async def disturb(session, _streams):
        prefilling = start([fresh(20_000, 3) for _ in range(4)], session)
        victim = await until(
            lambda: next((r for r in server.cluster()["replicas"] if r["backlog_tokens"]), None)
        )
        assert victim["running"] >= 2
        os.kill(victim["pid"], signal.SIGSTOP)
        placed = start([fresh(50, 3) for _ in range(32)], session)
        await asyncio.sleep(0.5)
        os.kill(victim["pid"], signal.SIGKILL)
        assert_whole([*await prefilling, *await placed])
        assert server.metric("paceline_failovers_total") >= failovers + victim["running"]

    failovers = server.metric("paceline_failovers_total")
    during_streams(server, disturb)


def test_two_workers_go_silent_3_s_apart_and_all_streams_end_on_the_others(server):
    async def disturb(_session, _streams):
        silent[0].suspend()
        await asyncio.sleep(3)
        silent[1].suspend()

    silent = [psutil.Process(replica["pid"]) for replica in server.cluster()["replicas"][:2]]
    try:
        during_streams(server, disturb, length=300)
        # So the streams did not wait for either to be replaced.
        assert [worker.status() for worker in silent] == [psutil.STATUS_STOPPED] * 2
    finally:
        for worker in silent:
            worker.resume()


def test_a_hung_engine_is_replaced_and_its_streams_move(server):
    async def disturb(session, _streams):
        # Its client leaves, or it would go on to hang the next engine too.
        hanging = start([ClientStream([HANGING] * 8, 1)], session)
        await asyncio.sleep(2)
        hanging.cancel()

    before = replica_ids(server)
    during_streams(server, disturb)
    assert len(before - replica_ids(server)) == 1


def test_a_request_that_kills_workers_is_given_up_and_takes_no_other_with_it(server):
    async def disturb(_session, _streams):
        url = f"{server.url}/v1"
        async with openai.AsyncOpenAI(
            base_url=url, api_key=server.api_key, max_retries=0
        ) as client:
            with pytest.raises(openai.APIError, match="3 workers died"):
                await client.completions.create(
                    model=DEFAULT_MODEL, prompt=[FATAL] * 8, stream=True
                )

    before = replica_ids(server)
    during_streams(server, disturb)
    assert before & replica_ids(server)


def test_without_admission_streams_go_on_and_new_requests_are_served(server):
    async def disturb(session, _streams):
        streams = [fresh(100, 100_000) for _ in range(8)]
        endless = start(streams, session)
        await until(lambda: all(stream.tokens for stream in streams))
        # With the controller stopped, no new actor can be what serves them.
        controller.suspend()
        try:
            os.kill(old_pid, signal.SIGKILL)
            before = [len(stream.tokens) for stream in streams]
            assert_whole(await start([fresh(100, 5) for _ in range(20)], session))
            assert all(len(s.tokens) > n for s, n in zip(streams, before, strict=True))
        finally:
            controller.resume()
        await until(lambda: sum(r["running"] for r in server.cluster()["replicas"]) == 8)
        endless.cancel()
        assert server.cluster()["admission"]["pid"] != old_pid

    (controller,) = (p for p in server.processes() if p.name().startswith("ray::ServeController"))
    old_pid, failovers = (
        server.cluster()["admission"]["pid"],
        server.metric("paceline_failovers_total"),
    )
    during_streams(server, disturb)
    assert server.metric("paceline_failovers_total") == failovers


def test_a_dead_gateway_s_requests_are_aborted(server):
    async def scenario():
        async with connect(server.url, server.api_key) as session:
            streams, running, victim, kept = await endless_streams_on_both_gateways(server, session)
            os.kill(victim["pid"], signal.SIGKILL)
            await until(lambda: sum(stream.error is not None for stream in streams) == 32 - kept)
            await until(lambda: sum(r["running"] for r in server.cluster()["replicas"]) == kept)
            running.cancel()
            await until(lambda: all(g["id"] != victim["id"] for g in server.cluster()["gateways"]))

    asyncio.run(scenario())


def test_sigterm_lets_open_requests_finish_even_if_a_gateway_dies_meanwhile(server):
    def one_has_finished():
        return "Finished server process" in server.log.read_text()

    async def scenario():
        async with connect(server.url, server.api_key) as session:
            endless, holding, victim, kept = await endless_streams_on_both_gateways(server, session)
            streams = [fresh(100, 200) for _ in range(16)]
            running = start(streams, session)
            await until(lambda: all(len(stream.tokens) > 5 for stream in streams))
            server.process.terminate()
            await until(lambda: not server.listening())
            assert_whole(await running)

            os.kill(victim["pid"], signal.SIGKILL)
            # Serve replaces it. The new one has nothing to wait for, so it is the first to finish.
            await until(lambda: one_has_finished() or server.process.poll() is not None, 300)
            assert sum(stream.error is None for stream in endless) == kept
            assert not server.listening()
            family.extend(server.processes())
            holding.cancel()

    family = server.processes()
    asyncio.run(scenario())
    assert server.process.wait(60) == 0
    assert psutil.wait_procs(family, timeout=5)[1] == []
