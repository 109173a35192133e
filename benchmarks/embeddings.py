"""Texts embedded in a second by one replica on the CPU, against `vllm serve` on the same cores."""

import asyncio
import random
import statistics
import time

from benchmarks.harness import servers
from benchmarks.harness.client import connect
from benchmarks.harness.results import Case, Results

CLIENTS, TEXTS_EACH, ROUNDS, ROUND_S = 8, 32, 3, 15
WORDS = "the a service model answer request stream token pace queue memory steady long short"


async def _texts_per_s(url: str) -> float:
    chance, began_s = random.Random(0), time.monotonic()

    async def client() -> int:
        done = 0
        while time.monotonic() < began_s + ROUND_S:
            lengths = [chance.randint(20, 200) for _ in range(TEXTS_EACH)]
            texts = [" ".join(chance.choices(WORDS.split(), k=length)) for length in lengths]
            body = {"input": texts, "encoding_format": "base64"}
            async with session.post("/v1/embeddings", json=body, raise_for_status=True) as response:
                done += len((await response.json())["data"])
        return done

    async with connect(url) as session:
        counts = await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return sum(counts) / (time.monotonic() - began_s)


def run() -> Results:
    flags = "--dtype", "float32"
    with (
        servers.paceline(*flags, model=servers.EMBEDDER) as ours,
        servers.vllm_serve(1, *flags, model=servers.EMBEDDER) as (theirs,),
    ):
        # They take turns, because a shared core's speed drifts.
        rounds = [[asyncio.run(_texts_per_s(s.url)) for s in (ours, theirs)] for _ in range(ROUNDS)]
    ours_per_s, theirs_per_s = map(statistics.median, zip(*rounds, strict=True))
    return Results({"throughput": Case(ours_per_s, theirs_per_s, "texts/s", "measured", True)})
