"""The time to a cached turn's first token, of which most is spent outside the GPU."""

import asyncio
import contextlib
import itertools
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import aiohttp
import msgspec
import transformers

from benchmarks.harness import servers
from benchmarks.harness.agent_fleet import DEVICE
from benchmarks.harness.client import ClientStream, connect
from benchmarks.harness.modelled_gpu.presets import NOISE
from benchmarks.harness.results import Case, Results
from cluster.config import DEFAULT_MODEL
from scheduler.targets import DEFAULT_GAP_MS

CONTEXT_TOKENS, MESSAGES, NEW_TOKENS = 100_000, 120, 700
WARM_UP_TURNS, TURNS = 5, 30
PAUSE_S = 0.3
# VLLM_USE_FASTOKENS=1 makes this call, but only for a fastokens newer than the one pinned here.
WITH_FASTOKENS = (
    "import fastokens; fastokens.patch_transformers(); "
    "from vllm.entrypoints.cli.main import main; main()"
)
BASELINES = {
    "first-token": [str(servers.BIN / "vllm")],
    "first-token-tuned": [sys.executable, "-c", WITH_FASTOKENS],
}


def run() -> Results:
    flags, messages = servers.modelled_flags(DEVICE.profile, noise=NOISE), _messages()
    config = {"chunk_size": DEVICE.profile.chunk_size, "host_cache": "40MB"}
    with servers.paceline(*flags, config=config) as server:
        ours_s, our_gap_s = asyncio.run(_converse(server.url, messages))
    cases = {}
    notes = []
    for case, program in BASELINES.items():
        budget = "--max-num-batched-tokens", "8192"
        with servers.vllm_serve(1, *flags, *budget, program=program) as (stock,):
            theirs_s, gap_s = asyncio.run(_converse(stock.url, messages))
        cases[case] = Case(1000 * ours_s, 1000 * theirs_s, "ms", "modelled GPU", False)
        notes.append(f"{case}: the baseline's neighbour had a worst gap of {1000 * gap_s:.0f} ms.")
    cases["neighbour"] = Case(1000 * our_gap_s, DEFAULT_GAP_MS, "ms", "modelled GPU", False)
    return Results(cases, notes)


def _messages() -> list[dict[str, str]]:
    """Real code: that of the transformers package, cut into messages."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)

    def tokens() -> Iterator[int]:
        for path in sorted(Path(transformers.__file__).parent.glob("*.py")):
            yield from tokenizer.encode(path.read_text(), verbose=False)

    code, roles = tokens(), itertools.cycle(("user", "assistant"))
    sizes = [CONTEXT_TOKENS // MESSAGES] * MESSAGES + [NEW_TOKENS] * (WARM_UP_TURNS + TURNS)
    texts = (tokenizer.decode([*itertools.islice(code, size)]) for size in sizes)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


async def _converse(url: str, messages: list[dict[str, str]]) -> tuple[float, float]:
    """The median time to a turn's first token, and the neighbour's worst gap meanwhile."""
    async with connect(url) as session:
        neighbour, times_s = ClientStream(list(range(1000, 1100)), 100_000), []
        await _turn(session, messages[:MESSAGES])
        streaming = asyncio.create_task(neighbour.run(session))
        for turn in range(WARM_UP_TURNS + TURNS):
            if turn == WARM_UP_TURNS:
                neighbour.times_s.clear()
            await asyncio.sleep(PAUSE_S)
            times_s.append(await _turn(session, messages[: MESSAGES + turn + 1]))
        if streaming.done():
            raise RuntimeError(f"The neighbour ended early: {neighbour.error}")
        streaming.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await streaming
    return statistics.median(times_s[WARM_UP_TURNS:]), max(neighbour.gaps_s)


async def _turn(session: aiohttp.ClientSession, messages: list[dict[str, str]]) -> float:
    options = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "stream": True}
    body = msgspec.json.encode({"messages": messages, **options})
    headers = {"Content-Type": "application/json", "X-Session-ID": "agent"}
    sent_s = time.monotonic()
    async with session.post("/v1/chat/completions", data=body, headers=headers) as response:
        response.raise_for_status()
        # vLLM sends the first event, which has the role, only once it has the first token.
        times_s = [
            time.monotonic() async for line in response.content if line.startswith(b"data: {")
        ]
    return times_s[0] - sent_s
