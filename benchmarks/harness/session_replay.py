"""Runs the simulator's closed loop of clients against a real server, by the wall clock."""

import asyncio
import functools
import itertools
import random
import time
from collections.abc import Sequence

import aiohttp
import msgspec
import transformers

from benchmarks.harness.client import connect
from cluster.config import DEFAULT_MODEL
from scheduler.simulation.job import Job
from scheduler.simulation.judging.carrying import SessionRun, SessionScenario
from scheduler.simulation.judging.closed_loop import ClosedLoop

LOOK_S = 0.01
_runs = itertools.count()


def replay_sessions(url: str, scenario: SessionScenario, clients: int) -> SessionRun:
    """No two runs share any text, so each starts cold."""
    loop = scenario.closed_loop(clients)
    asyncio.run(_Replay(loop, scenario.workload.span_tokens).run(url))
    return SessionRun.of(loop)


@functools.cache
def _words() -> Sequence[str]:
    """Each is one token, wherever it stands."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    words = (tokenizer.decode([token]) for token in range(1000, 20_000))
    plain = [word for word in words if word[0] == " " and word[1:].isascii() and word[1:].isalpha()]
    return [word for word in plain if len(tokenizer.encode(word)) == 1]


class _Replay:
    def __init__(self, loop: ClosedLoop, span_tokens: int) -> None:
        self._loop = loop
        self._span_tokens = span_tokens
        self._run = next(_runs)
        self._text = functools.lru_cache(100_000)(self._fresh_text)
        _words()
        self._started_s = time.monotonic()

    def _now_ms(self) -> float:
        return 1000 * (time.monotonic() - self._started_s)

    async def run(self, url: str) -> None:
        loop, turns = self._loop, set[asyncio.Task[None]]()
        async with connect(url) as session, asyncio.TaskGroup() as group:
            while not loop.decided:
                while loop.next_arrival_ms <= self._now_ms():
                    turns.add(
                        turn := group.create_task(self._turn(session, loop.arrive(self._now_ms())))
                    )
                    turn.add_done_callback(turns.discard)
                await asyncio.sleep(LOOK_S)
                loop.expire(self._now_ms())
            for turn in turns:
                turn.cancel()

    def _fresh_text(self, seed: object, tokens: int) -> str:
        return "".join(random.Random(f"{self._run}-{seed}").choices(_words(), k=tokens))

    def _prompt(self, job: Job) -> str:
        keys, span = job.request.prefix_keys, self._span_tokens
        runs = [self._text(key, span * len(list(spans))) for key, spans in itertools.groupby(keys)]
        return "".join(runs) + self._fresh_text(job.id, job.tokens - span * len(keys))

    async def _turn(self, session: aiohttp.ClientSession, job: Job) -> None:
        body = {
            "model": DEFAULT_MODEL,
            "prompt": self._prompt(job),
            "max_tokens": job.request.output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        headers = {"X-Session-ID": str(job.request.session), "Content-Type": "application/json"}
        data = msgspec.json.encode(body)
        async with session.post("/v1/completions", data=data, headers=headers) as response:
            if response.status == 429:
                wait_ms = 1000 * int(response.headers.get("Retry-After", 1))
                return self._loop.refuse(job, self._now_ms() + wait_ms)
            response.raise_for_status()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    chunk = msgspec.json.decode(line[6:])
                    if chunk["choices"]:
                        self._loop.token(job, self._now_ms())
                    else:
                        details = chunk["usage"].get("prompt_tokens_details") or {}
                        job.found_tokens = details.get("cached_tokens", 0)
        return self._loop.finish(job)
