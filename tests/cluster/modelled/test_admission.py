import asyncio

import pytest

from benchmarks.harness.client import ClientStream, connect
from tests.cluster.modelled.setup import KEYS
from tests.streams import assert_whole, fresh, start, until

pytestmark = pytest.mark.engine


def test_a_burst_through_two_gateways_spreads_evenly(server):
    async def scenario():
        async with connect(server.url, server.api_key) as session:
            # Short, since a replica that the machine holds up in a prefill is rightly given fewer.
            streams = [fresh(4, 10_000) for _ in range(64)]
            running = start(streams, session)
            await until(lambda: all(len(stream.tokens) > 5 for stream in streams))
            cluster = server.cluster()
            held = [
                server.metric("paceline_open_streams", gateway=g["id"]) for g in cluster["gateways"]
            ]
            running.cancel()
            return [replica["running"] for replica in cluster["replicas"]], held

    placed, held = asyncio.run(scenario())
    assert sum(placed) == sum(held) == 64 and all(held)
    assert 14 <= min(placed) <= max(placed) <= 18


def test_a_next_turn_goes_where_its_prefix_is_unless_it_is_salted(server):
    async def computed(streams, **options):
        before = server.metric("paceline_prefill_tokens_total")
        async with connect(server.url, server.api_key) as session:
            assert_whole(await start(streams, session, **options))
        return server.metric("paceline_prefill_tokens_total") - before

    firsts = [fresh(2048, 5) for _ in range(8)]
    assert asyncio.run(computed(firsts)) == 8 * 2048
    for first in firsts:
        turn = [*first.prompt, *first.tokens, *fresh(95, 0).prompt]
        assert asyncio.run(computed([ClientStream(turn, 2)])) == 100
    assert asyncio.run(computed([ClientStream(turn, 2)], cache_salt="mine")) == 2148


def test_a_flooding_tenant_gets_429_and_another_tenant_goes_ahead_of_its_queue(server):
    async def scenario():
        async with (
            connect(server.url, KEYS["alice"]) as alice,
            connect(server.url, KEYS["bob"]) as bob,
        ):
            flood = [fresh(10_000, 2) for _ in range(150)]
            flooding = start(flood, alice)
            await until(lambda: any(stream.status == 429 for stream in flood))
            assert_whole(await start([fresh(2000, 2)], bob))
            still_queued = server.cluster()["admission"]["queued"]
            flooding.cancel()
            return still_queued, next(stream for stream in flood if stream.status == 429)

    still_queued, refused = asyncio.run(scenario())
    assert still_queued > 40
    assert int(refused.retry_after) >= 1 and "queue" in refused.error


def test_a_grant_rises_with_the_cluster_s_backlog(server):
    def budgets():
        return [replica["prefill_budget"] for replica in server.cluster()["replicas"]]

    async def scenario():
        async with connect(server.url, server.api_key) as session:
            streams = [fresh(20, 10_000) for _ in range(8)]
            streaming = start(streams, session)
            await until(lambda: all(len(stream.tokens) > 20 for stream in streams))
            quiet = budgets()
            loading = start([fresh(60_000, 1) for _ in range(8)], session)
            await until(lambda: min(budgets()) > max(quiet), timeout_s=30)
            streaming.cancel()
            loading.cancel()

    asyncio.run(scenario())
