"""However a request is scheduled, its answer is transformers' own."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.harness.client import connect
from tests.reference import assert_as_transformers, greedy, story
from tests.streams import fresh, start, until

pytestmark = pytest.mark.engine


def test_unchunked_and_on_the_steady_path(client, server):
    hits = server.metric("paceline_steady_decode_hits_total")
    cut = server.metric("paceline_chunks_total", kind="first")
    assert_as_transformers(greedy(client, "Once upon a time", 20))
    assert server.metric("paceline_steady_decode_hits_total") == hits + 19
    assert server.metric("paceline_chunks_total", kind="first") == cut


def test_batched(client):
    assert_as_transformers(greedy(client, [story("tide", n) for n in range(1, 7)], 10))


def test_after_a_prefix_hit(client):
    opening = story("harvest", 26)
    assert_as_transformers(greedy(client, opening, 2))
    again = greedy(client, f"{opening} And then", 8)
    assert again.usage.prompt_tokens_details.cached_tokens >= 256
    assert_as_transformers(again)


def test_a_3000_token_prompt_is_cut_into_chunks_and_holds_nobody_up(client, server):
    def backlog():
        return sum(replica["backlog_tokens"] for replica in server.cluster()["replicas"])

    def running():
        return [replica["running"] for replica in server.cluster()["replicas"]]

    async def scenario(pool):
        async with connect(server.url) as session:
            # Whichever replica gets the long prompt must have a stream. Two streams need not be
            # enough, because a replica that was timed while the machine was busy is given fewer.
            await until(lambda: running() == [0, 0])
            streams, streaming = [], []
            while not all(running()):
                assert len(streams) < 16, server.get("/cluster").text
                streams.append(fresh(10, 2000))
                streaming.append(start(streams[-1:], session))
                await until(lambda: streams[-1].tokens and sum(running()) == len(streams))

            long = pool.submit(greedy, client, story("river", 236), 4)
            await until(lambda: backlog() > 2000)
            before = [len(stream.tokens) for stream in streams]
            shorts = await start([fresh(20, 2) for _ in range(4)], session)
            await until(
                lambda: all(len(s.tokens) > n + 5 for s, n in zip(streams, before, strict=True))
            )
            assert all(len(short.tokens) == 2 for short in shorts) and backlog() > 1000
            for each in streaming:
                each.cancel()
            return await asyncio.wrap_future(long)

    middle_chunks = server.metric("paceline_chunks_total", kind="extend")
    with ThreadPoolExecutor() as pool:
        completion = asyncio.run(scenario(pool))
    assert completion.usage.prompt_tokens > 2900
    assert server.metric("paceline_chunks_total", kind="extend") > middle_chunks + 5
    assert_as_transformers(completion)
