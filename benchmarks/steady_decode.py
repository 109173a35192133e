"""Host time for a step of decodes: Paceline's scheduler beside vLLM's own, both asynchronous."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from actors.common.messages import Reported, encode
from actors.engine.core.scheduler import PacedScheduler
from benchmarks.harness.engines import ModelledEngine
from benchmarks.harness.modelled_gpu.options import Speculation
from benchmarks.harness.results import Case, Results
from benchmarks.harness.workloads import scenario
from scheduler.simulation.workload import Workload

ROUNDS = 5
STEPS_PER_ROUND = 96
KV_TOKENS = 1_600_000
CHAT_REQUESTS = 1000
# Near what one replica sustains.
CHAT_RPS = 14
# Each case's options. Prompts are long enough that windows slide and states move on.
FEATURES: dict[str, dict[str, Any]] = {
    "sliding": {"layout": "gemma", "prompt_tokens": (1100, 1400), "kv_tokens": 2 * KV_TOKENS},
    "mamba": {"layout": "mamba", "prompt_tokens": (100, 884), "kv_tokens": 2 * KV_TOKENS},
    "offload": {"flags": ("--kv-offloading-size", "1")},
    "speculative": {"speculation": Speculation()},
}


@dataclass
class Stopwatch:
    """Thread time, which leaves out whatever else the machine is doing."""

    total_s: float = 0.0

    def timing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any) -> Any:
            started_s = time.thread_time()
            result = function(*args)
            self.total_s += time.thread_time() - started_s
            return result

        return timed


class DecodeBatch:
    """An engine in which `size` requests of staggered lengths are decoding."""

    def __init__(
        self,
        size: int,
        flags: Sequence[str] = (),
        prompt_tokens: tuple[int, int] = (100, 400),
        kv_tokens: int = KV_TOKENS,
        **options: Any,
    ) -> None:
        self.engine = engine = ModelledEngine(*flags, kv_tokens=kv_tokens, gap_ms=1000, **options)
        chance = random.Random(size)
        for index in range(size):
            prompt = chance.choices(range(1000, 40_000), k=chance.randint(*prompt_tokens))
            engine.add(f"request-{index}", prompt, max_tokens=4096)
        while not all(request.num_output_tokens for request in engine.scheduler.requests.values()):
            engine.step()

        self._schedule, self._update = Stopwatch(), Stopwatch()
        scheduler = engine.scheduler
        scheduler.schedule = self._schedule.timing(scheduler.schedule)
        scheduler.update_from_output = self._update.timing(scheduler.update_from_output)

    def _report(self) -> None:
        """As the engine's loop does after each step."""
        scheduler = self.engine.scheduler
        if isinstance(scheduler, PacedScheduler) and scheduler.reporter.is_due(
            scheduler.now_ms(), idle=False
        ):
            encode([Reported(scheduler.report())])

    def measure(self) -> tuple[float, float]:
        """Microseconds a step: scheduling with its reports, and that with the update."""
        self._schedule.total_s = self._update.total_s = 0.0
        report = self._schedule.timing(self._report)
        for _ in range(STEPS_PER_ROUND):
            self.engine.step()
            report()
        schedule_us = 1e6 * self._schedule.total_s / STEPS_PER_ROUND
        return schedule_us, schedule_us + 1e6 * self._update.total_s / STEPS_PER_ROUND


def _alternate(*batches: DecodeBatch) -> list[tuple[float, float]]:
    rounds = [[batch.measure() for batch in batches] for _ in range(ROUNDS)]
    return [
        (statistics.mean(r[0] for r in own), statistics.mean(r[1] for r in own))
        for own in zip(*rounds, strict=True)
    ]


def _case(ours_us: float, stock_us: float) -> Case:
    return Case(ours_us, stock_us, "µs a step", "modelled GPU", higher_is_better=False)


def _chat_hit_rate() -> float:
    workload = Workload(scenario("chat").workload.requests[:CHAT_REQUESTS]).at_rate(CHAT_RPS)
    engine, chance = ModelledEngine(), random.Random(0)
    start_ms = engine.device.elapsed_ms
    for number, request in enumerate(workload.requests):
        while engine.busy and engine.device.elapsed_ms < start_ms + request.arrival_ms:
            engine.step()
        engine.device.elapsed_ms = max(engine.device.elapsed_ms, start_ms + request.arrival_ms)
        prompt = chance.choices(range(1000, 40_000), k=request.prompt_tokens)
        engine.add(str(number), prompt, request.output_tokens)
    while engine.busy:
        engine.step()
    tally = engine.scheduler.tally
    return float(tally.steady_decode_hits / (tally.steady_decode_hits + tally.fallbacks.total()))


def _tokens_per_s(size: int, asynchronous: bool) -> list[float]:
    """With the path on and off, and the device taking its real time."""
    batches = [DecodeBatch(size, steady=on, asynchronous=asynchronous) for on in (True, False)]
    elapsed_s = [0.0, 0.0]
    for _ in range(2):
        for index, batch in enumerate(batches):
            batch.engine.device.timeline.instant = False
            started_s = time.perf_counter()
            batch.measure()
            elapsed_s[index] += time.perf_counter() - started_s
    return [2 * size * STEPS_PER_ROUND / seconds for seconds in elapsed_s]


def run() -> Results:
    cases, notes = {}, []
    for size in (64, 256, 1024):
        ours, stock, full = _alternate(
            DecodeBatch(size), DecodeBatch(size, paced=False), DecodeBatch(size, steady=False)
        )
        cases[f"schedule-{size}"] = _case(ours[0], stock[0])
        if size == 256:
            step = _case(ours[1], stock[1])
            notes.append(f"A step of 256 that falls back takes {full[0] / stock[0]:.2f} × vLLM's.")
    cases["step-256"] = step
    for name, options in FEATURES.items():
        ours, stock = _alternate(
            DecodeBatch(256, **options), DecodeBatch(256, paced=False, **options)
        )
        cases[f"{name}-256"] = _case(ours[0], stock[0])
        notes.append(f"With its update, a {name} step is {stock[1] / ours[1]:.1f} × as fast.")
    notes.append(
        f"Hit rate on {CHAT_REQUESTS} chat requests at {CHAT_RPS} a second: {_chat_hit_rate():.0%}."
    )
    for asynchronous in (True, False):
        on, off = _tokens_per_s(256, asynchronous)
        notes.append(
            f"256 decodes, {'a' * asynchronous}synchronous: {on:,.0f} tokens/s on, {off:,.0f} off."
        )
    return Results(cases, notes)
