import asyncio

import openai
import psutil
import pytest

from cluster.config import DEFAULT_MODEL as MODEL
from tests.cluster.real.requests import QUESTION, tool
from tests.streams import until

pytestmark = pytest.mark.engine

DAYS = {
    "type": "object",
    "properties": {day: {"enum": ["sun", "rain"]} for day in "abcdefghijkl"},
    "required": list("abcdefghijkl"),
    "additionalProperties": False,
}
LONG = {"max_tokens": 80, "extra_body": {"ignore_eos": True}}
KINDS = {
    "greedy": LONG | {"temperature": 0, "logprobs": True},
    "seeded": LONG | {"temperature": 1, "seed": 3, "n": 2, "frequency_penalty": 0.5},
    "schema": {
        "temperature": 0,
        "max_tokens": 120,
        "response_format": {"type": "json_schema", "json_schema": {"name": "d", "schema": DAYS}},
    },
    "tool": {"temperature": 0, "max_tokens": 120} | tool(DAYS),
}


async def collect(client, options, seen):
    stream = await client.chat.completions.create(
        model=MODEL,
        messages=QUESTION,
        stream=True,
        stream_options={"include_usage": True},
        **options,
    )
    texts, logprobs, ends = {}, [], {}
    async for chunk in stream:
        for choice in chunk.choices:
            calls = choice.delta.tool_calls or ()
            text = (choice.delta.content or "") + "".join(c.function.arguments or "" for c in calls)
            texts[choice.index] = texts.get(choice.index, "") + text
            ends[choice.index] = choice.finish_reason
            logprobs += (
                [token.logprob for token in choice.logprobs.content] if choice.logprobs else []
            )
            seen.append(text)
    return texts, ends, chunk.usage.completion_tokens, chunk.usage.prompt_tokens, logprobs


def test_with_every_worker_killed_streams_wait_and_then_end_as_if_undisturbed(server):
    async def run(kill):
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            workers = [psutil.Process(replica["pid"]) for replica in server.cluster()["replicas"]]
            engines = [child for worker in workers for child in worker.children()]
            seen = {kind: [] for kind in KINDS}
            answers = asyncio.gather(*(collect(client, KINDS[kind], seen[kind]) for kind in KINDS))
            if kill:
                await until(lambda: all(sum(map(bool, texts)) >= 3 for texts in seen.values()))
                for worker in workers:
                    worker.kill()
                await until(lambda: server.get("/health").status_code == 503)
                # Kubernetes keeps this gateway in the Service, so that it can still be scraped.
                await until(lambda: server.get("/ready").is_success)
                await until(lambda: not any(engine.is_running() for engine in engines))
            return await answers

    undisturbed = asyncio.run(run(kill=False))
    for (*expected, expected_logprobs), (*got, logprobs) in zip(
        undisturbed, asyncio.run(run(kill=True)), strict=True
    ):
        assert got == expected
        assert logprobs == pytest.approx(expected_logprobs, abs=1e-3)
    assert server.metric("paceline_failovers_total") == 5
