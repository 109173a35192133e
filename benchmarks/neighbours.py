"""One stream's worst gap on the modelled GPU, while another client sends a burdensome request."""

import asyncio
import contextlib
import http.client
import itertools
import json
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil

from actors.api.memory import SHARE_OF_CGROUP
from benchmarks.harness import servers
from benchmarks.harness.client import ClientStream, connect
from benchmarks.harness.results import Case, Results

WORST_GAP_MS = 250
CHART_GATEWAY_BYTES = 6 << 30
# Long enough for the gateway's helper process to go idle and be ended.
SETTLE_S = 15


class Burden(NamedTuple):
    path: str
    body: bytes
    copies: int = 1
    patience_s: float = 120
    """The client hangs up after this long."""
    stalls: bool = False


def _json(**fields: object) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


def _burdens(scale: int) -> Iterator[tuple[str, Burden]]:
    complete, chat = "/v1/completions", "/v1/chat/completions"
    prompts = [[1000 + n] + [7] * 15_999 for n in range(16 * scale)]
    yield "choices", Burden(complete, _json(prompt=prompts, n=128, max_tokens=4))
    empty_lists = b"[]," * (9_700_000 * scale)
    yield "unknown-field", Burden(complete, b'{"prompt":"a","unknown":[%b[]]}' % empty_lists)
    messages = [{"role": "user", "content": "a"}] * (100_000 * scale)
    yield "messages", Burden(chat, _json(messages=messages, max_tokens=4))
    prompt = list(itertools.islice(itertools.cycle(range(1000, 40_000)), 16_000 * scale))
    yield (
        "prompt-logprobs",
        Burden(complete, _json(prompt=prompt, prompt_logprobs=20, max_tokens=1)),
    )
    bias = dict.fromkeys(range(49_000 * scale), 1)
    yield "logit-bias", Burden(complete, _json(prompt="a", n=128, logit_bias=bias))
    yield "tokenize", Burden("/tokenize", _json(prompt="Some words, " * (350_000 * scale)))
    schema = {"properties": {f"key_{n}": {"type": "string"} for n in range(5000 * scale)}}
    body = _json(prompt="a", structured_outputs={"json": schema | {"type": "object"}})
    yield "schema", Burden(complete, body, patience_s=5)
    yield (
        "stalled-upload",
        Burden(complete, _json(prompt="a " * 1_000_000), 10 * scale, stalls=True),
    )
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 10**7}}
    yield (
        "many-bodies",
        Burden(chat, _json(messages=[{"role": "user", "content": [image]}]), 20 * scale),
    )


def _send(address: str, burden: Burden) -> str:
    """The response's status. It runs on a thread, so that it cannot hold up the stream's loop."""
    with contextlib.closing(http.client.HTTPConnection(address, timeout=burden.patience_s)) as link:
        headers = {"Content-Type": "application/json", "Content-Length": str(len(burden.body))}
        sent = memoryview(burden.body)[: len(burden.body) // 2 if burden.stalls else None]
        try:
            link.request("POST", burden.path, sent, headers)
            response = link.getresponse()
            while response.read(1 << 20):
                pass
        except TimeoutError:
            return "hung up"
    return str(response.status)


async def _beside_a_stream(
    url: str, burden: Burden, sample: Callable[[], None]
) -> tuple[float, str]:
    async with connect(url) as session:
        stream = ClientStream([5, 6, 7], 100_000)
        streaming = asyncio.create_task(stream.run(session))
        await asyncio.sleep(1)
        with ThreadPoolExecutor(burden.copies) as pool:
            address = url.removeprefix("http://")
            # Starting hundreds of busy threads takes seconds, which this loop must spend reading.
            starts = (pool.submit(_send, address, burden) for _ in range(burden.copies))
            sends = await asyncio.to_thread(list, starts)
            while not all(send.done() for send in sends):
                await asyncio.to_thread(sample)
                await asyncio.sleep(0.25)
        await asyncio.sleep(1)
        if streaming.done():
            raise RuntimeError(f"The stream ended early: {stream.error}")
        worst_s = max(*stream.gaps_s, time.monotonic() - stream.times_s[-1])
        streaming.cancel()
    statuses = Counter(send.result() for send in sends)
    return 1000 * worst_s, ", ".join(f"{count} × {status}" for status, count in statuses.items())


def _memory_mb(pid: int) -> int:
    """The process, and what its descendants hold beyond the pages that a fork shares with it."""
    process = psutil.Process(pid)
    total = process.memory_info().rss
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if (parent := child.parent()) and parent != process:
                total += max(child.memory_info().rss - parent.memory_info().rss, 0)
    return total >> 20


def run() -> Results:
    config = {"limits": {"memory_bytes": int(SHARE_OF_CGROUP * CHART_GATEWAY_BYTES)}}
    cases, notes = {}, []
    with servers.paceline(*servers.modelled_flags(), config=config) as server:

        def pids() -> tuple[int, int]:
            cluster = server.cluster()
            return cluster["gateways"][0]["pid"], cluster["replicas"][0]["engine_pid"]

        gateway, engine = first_pids = pids()
        sizes_mb, engine_mb = [_memory_mb(gateway)], _memory_mb(engine)
        for scale, suffix in (1, ""), (10, "-10x"):
            for name, burden in _burdens(scale):
                first = len(sizes_mb)
                gap_ms, statuses = asyncio.run(
                    _beside_a_stream(
                        server.url, burden, lambda: sizes_mb.append(_memory_mb(gateway))
                    )
                )
                cases[name + suffix] = Case(gap_ms, WORST_GAP_MS, "ms", "modelled GPU", False)
                peak_mb = max(sizes_mb[first - 1 :])
                notes.append(f"{name}{suffix}: {statuses}; the gateway reached {peak_mb} MB.")
        time.sleep(SETTLE_S)
        if pids() != first_pids or max(sizes_mb) << 20 > CHART_GATEWAY_BYTES:
            raise RuntimeError("An actor was replaced, or the gateway outgrew the chart's limit.")
        notes.append(
            f"Memory in MB, start to end: gateway {sizes_mb[0]} to {_memory_mb(gateway)}, with a "
            f"peak of {max(sizes_mb)}; engine {engine_mb} to {_memory_mb(engine)}."
        )
    return Results(cases, notes)
