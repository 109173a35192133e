"""What a 3,000-token prompt does to its neighbours on one replica: real model, default settings.

`python -m benchmarks.long_prompt FILE` also draws the stream's gaps.
"""

import asyncio
import random
import statistics
import sys
import time
from dataclasses import dataclass

from benchmarks.harness import servers
from benchmarks.harness.client import ClientStream, connect
from benchmarks.harness.results import Case, Results

QUIET_TOKENS = 60
LONG_TOKENS, SHORT_TOKENS = 3000, 20


@dataclass(frozen=True)
class Observation:
    ready_s: float
    stream: ClientStream
    long: ClientStream
    short: ClientStream

    @property
    def quiet_gap_s(self) -> float:
        return statistics.median(self.stream.gaps_s[: QUIET_TOKENS - 1])

    @property
    def worst_gap_s(self) -> float:
        return max(self.stream.gaps_s[QUIET_TOKENS - 1 :])


async def _trial(url: str, ready_s: float) -> Observation:
    stream, long, short, warm_up = (
        ClientStream(random.choices(range(1000, 40_000), k=prompt_tokens), length)
        for prompt_tokens, length in ((20, 4000), (LONG_TOKENS, 1), (SHORT_TOKENS, 1), (20, 5))
    )

    async def tokens(count: int) -> None:
        while len(stream.tokens) < count and not streaming.done():  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    async with connect(url) as session:
        await warm_up.run(session)
        streaming = asyncio.create_task(stream.run(session))
        await tokens(QUIET_TOKENS)
        prefilling = asyncio.create_task(long.run(session))
        await asyncio.sleep(1)
        await asyncio.gather(short.run(session), prefilling)
        await tokens(len(stream.tokens) + QUIET_TOKENS)
        streaming.cancel()
    return Observation(ready_s, stream, long, short)


def _trials() -> tuple[Observation, Observation]:
    started_s = time.monotonic()
    with servers.paceline() as server:
        ours = asyncio.run(_trial(server.url, time.monotonic() - started_s))
    started_s = time.monotonic()
    with servers.vllm_serve(1) as (server,):
        return ours, asyncio.run(_trial(server.url, time.monotonic() - started_s))


def _results(ours: Observation, stock: Observation) -> Results:
    figures = {
        "quiet-gap": (ours.quiet_gap_s, stock.quiet_gap_s),
        "worst-gap": (ours.worst_gap_s, stock.worst_gap_s),
        "short-first-token": (ours.short.first_token_s, stock.short.first_token_s),
        "long-first-token": (ours.long.first_token_s, stock.long.first_token_s),
        "start-up": (ours.ready_s, stock.ready_s),
    }
    return Results({name: Case(*pair, "s", "measured", False) for name, pair in figures.items()})


def run() -> Results:
    return _results(*_trials())


def _draw(ours: Observation, stock: Observation, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3), layout="constrained")
    axes = figure.subplots()
    for trial, name, colour in ((stock, "vllm serve", "#d1495b"), (ours, "Paceline", "#00798c")):
        times_s = [at_s - trial.long.sent_s for at_s in trial.stream.times_s[1:]]
        axes.plot(times_s, trial.stream.gaps_s, ".-", drawstyle="steps-pre", c=colour, label=name)
    axes.axvline(0, color="grey", linestyle=":")
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g} s")
    axes.set_xlabel(f"Seconds since another client sent a {LONG_TOKENS:,}-token prompt")
    axes.set_ylabel("Wait for each token")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=130)


if __name__ == "__main__":
    trials = _trials()
    _draw(*trials, sys.argv[1])
    _results(*trials).show("long-prompt")
