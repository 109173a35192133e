"""CPU for each streamed token with 256 streams: over all processes, and in a gateway alone."""

import asyncio
import contextlib
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence

import psutil

from benchmarks.harness import servers
from benchmarks.harness.client import ClientStream, connect
from benchmarks.harness.results import Case, Results
from benchmarks.harness.servers import Server
from scheduler.gateway.sizing import GATEWAY_TOKENS_PER_S

STREAMS = 256
ROUNDS = 2
# At an H100's own pace two cores fall behind, and vLLM then merges tokens into fewer chunks.
SLOWDOWN = 3
STEP_S = 0.045
IDLE_REQUESTS = 40

Side = Sequence[Server]
"""A server's processes, the one that clients call first."""


def _stream(length: int) -> ClientStream:
    return ClientStream(random.choices(range(1000, 40_000), k=32), length)


async def _cpu_us_per_token(side: Side, length: int) -> float:
    return await _us_per_token(side[0].url, lambda: sum(server.cpu_s() for server in side), length)


async def _us_per_token(url: str, cpu_s: Callable[[], float], length: int) -> float:
    async with connect(url) as session:
        before_s = cpu_s()
        streams = await asyncio.gather(*(_stream(length).run(session) for _ in range(STREAMS)))
        spent_s = cpu_s() - before_s
    if short := [stream for stream in streams if len(stream.tokens) != length]:
        raise RuntimeError(f"{len(short)} streams fell short: {short[0].error}")
    return 1e6 * spent_s / (STREAMS * length)


def one_gateway(server: Server) -> Case:
    """Tokens for each second of the gateway's own CPU time, beside what the default count assumes.

    A gateway is one event loop, so this is about what it can stream with a core to itself.
    """
    (gateway,) = (psutil.Process(entry["pid"]) for entry in server.cluster()["gateways"])
    _, *warm_us = (
        asyncio.run(_us_per_token(server.url, lambda: sum(gateway.cpu_times()[:2]), 300))
        for _ in range(ROUNDS + 1)
    )
    tokens_per_s = 1e6 / statistics.median(warm_us)
    return Case(tokens_per_s, GATEWAY_TOKENS_PER_S, "tokens/s", "modelled GPU", True)


async def _idle_first_token_ms(server: Server) -> float:
    times_ms = []
    async with connect(server.url) as session:
        for _ in range(IDLE_REQUESTS):
            await asyncio.sleep(0.05)
            times_ms.append(1000 * (await _stream(1).run(session)).first_token_s)
    return statistics.median(times_ms)


async def _worst_gap_while_tokenizing(server: Server) -> tuple[float, float]:
    """How long a prompt of about 100,000 tokens takes to tokenize, and a stream's worst gap."""
    text = " ".join(map(str, random.choices(range(10**6), k=15_000)))
    async with connect(server.url) as session:
        stream = _stream(10_000)
        streaming = asyncio.create_task(stream.run(session))
        await asyncio.sleep(0.5)
        started_s = time.monotonic()
        async with session.post("/tokenize", json={"prompt": text}, raise_for_status=True):
            took_s = time.monotonic() - started_s
        await asyncio.sleep(0.5)
        streaming.cancel()
    return 1000 * took_s, 1000 * max(stream.gaps_s)


@contextlib.contextmanager
def _handle_streaming() -> Iterator[Server]:
    port = servers.free_port()
    command = [sys.executable, "-m", "benchmarks.harness.handle_streaming", str(port), str(STEP_S)]
    with servers.spawn(command, port) as server:
        yield server.await_ready()


def _alternate(ours: Side, theirs: Side, their_length: int) -> Case:
    samples: tuple[list[float], list[float]] = [], []
    for _ in range(ROUNDS + 1):
        samples[0].append(asyncio.run(_cpu_us_per_token(ours, 300)))
        samples[1].append(asyncio.run(_cpu_us_per_token(theirs, their_length)))
    ours_us, theirs_us = (statistics.median(warm) for _, *warm in samples)
    return Case(ours_us, theirs_us, "µs a token", "modelled GPU", higher_is_better=False)


def run() -> Results:
    flags = servers.modelled_flags(slowdown=SLOWDOWN, host_ms=0)
    cases = {}
    with servers.paceline(*flags, "--gateways", "1") as ours:
        cases["one-gateway"] = one_gateway(ours)
        took_ms, gap_ms = asyncio.run(_worst_gap_while_tokenizing(ours))
        with _handle_streaming() as handles:
            cases["ray-handle"] = _alternate([ours], [handles], their_length=60)
        with servers.vllm_serve(1, *flags) as (bare,), servers.vllm_router([bare]) as router:
            cases["vllm-serve"] = _alternate([ours], [router, bare], their_length=300)
            ours_ms, bare_ms = (asyncio.run(_idle_first_token_ms(s)) for s in (ours, bare))
    with servers.paceline(*flags, "--gateways", "2") as two:
        two_us = [asyncio.run(_cpu_us_per_token([two], 300)) for _ in range(2)][-1]
        two_ms = asyncio.run(_idle_first_token_ms(two))
    notes = [
        f"Idle, a first token takes {ours_ms - bare_ms:.1f} ms longer than from bare `vllm serve`.",
        f"With two gateways: {two_us:.0f} µs a token, and {two_ms - bare_ms:.1f} ms longer.",
        f"A long prompt took {took_ms:.0f} ms to tokenize; the worst gap was {gap_ms:.0f} ms.",
    ]
    return Results(cases, notes)
