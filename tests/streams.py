"""Helpers for tests that stream from a live cluster."""

import asyncio
import random

from benchmarks.harness.client import ClientStream
from benchmarks.harness.modelled_tokens import answer


def fresh(prompt_tokens, length):
    """A stream whose prompt no replica has seen."""
    return ClientStream(random.choices(range(1000, 40_000), k=prompt_tokens), length)


def start(streams, session, **options):
    return asyncio.gather(*(stream.run(session, **options) for stream in streams))


async def until(condition, timeout_s=180):
    """Polls on a thread, so that a slow condition does not hold the streams up."""
    async with asyncio.timeout(timeout_s):
        while not (value := await asyncio.to_thread(condition)):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    return value


def assert_whole(streams):
    """On the modelled GPU: every token is there, once and in order, and is billed once."""
    for stream in streams:
        assert (stream.status, stream.error) == (200, None)
        assert stream.tokens == answer(stream.prompt, stream.length)
        assert stream.usage["prompt_tokens"] == len(stream.prompt)
        assert stream.usage["completion_tokens"] == stream.length
