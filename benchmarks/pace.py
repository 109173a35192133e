"""Whether one replica keeps its streams' pace while long prompts arrive, from a cold start.

It runs on modelled GPUs in the device's own time, so the results do not depend on the host.
"""

import copy
import itertools
import random
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import NormalDist
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutput

from benchmarks.harness.devices import WIDE
from benchmarks.harness.engines import ModelledEngine
from benchmarks.harness.modelled_gpu.options import Speculation
from benchmarks.harness.modelled_gpu.presets import NOISE, PRESETS, preset
from benchmarks.harness.ranks import ModelledRanks
from benchmarks.harness.results import Case, Results
from scheduler.step_time import StepShape, attention_pairs

GAP_MS = 50.0
# As in `wide`, which has the same device.
RANKS_GAP_MS = 100.0
REQUIRED_SHARE = 0.99
STREAMS = 2, 48
PROMPT_TOKENS = 12_000
PROMPT_EVERY_MS = 4000.0
PROMPTS_PER_PHASE = 15
# Streams have short prompts, so that starting them teaches a cold pacer little about prefill. They
# end and are replaced, which keeps the mean context near 1,000 tokens however fast the device is.
STREAM_PROMPT_TOKENS = 100
STREAM_ANSWER_TOKENS = 1000, 3000

# These settings are reported under the table, and are not cases: they were picked for being hard.
# Each has a preset, a gap in milliseconds, and changes to the preset.
HARDER: dict[str, tuple[str, float, dict[str, Any]]] = {
    "mamba with FP8's blocks": ("mamba", GAP_MS, {"layout": "mamba-fp8"}),
    "mamba with drafts": ("mamba", GAP_MS, {"speculation": Speculation()}),
    "mamba at a 30 ms gap": ("mamba", 30.0, {}),
    "moe at a 30 ms gap": ("moe", 30.0, {}),
}
HARDER_PROMPTS_PER_PHASE = 3


@dataclass
class Phase:
    """What happened at one number of streams."""

    steps_ms: list[float] = field(default_factory=list)
    """The steps that held a chunk of a long prompt."""
    prefill_tokens: int = 0
    prefill_ms: float = 0.0
    """The time during which a long prompt was unfinished, whether or not it was given a chunk."""
    streamed_tokens: int = 0
    elapsed_ms: float = 0.0


def share_within_gap(phases: Sequence[Phase], gap_ms: float = GAP_MS) -> float:
    steps_ms = [step_ms for phase in phases for step_ms in phase.steps_ms]
    return sum(step_ms <= gap_ms for step_ms in steps_ms) / len(steps_ms)


def prefill_tokens_per_s(phases: Sequence[Phase]) -> float:
    return 1000 * sum(p.prefill_tokens for p in phases) / sum(p.prefill_ms for p in phases)


class InformedPacer:
    """The baseline: vLLM's own scheduler, with each step's budget set from the true curve.

    It plans the largest chunk that noise would push past the gap only once in a hundred steps, and
    keeps drafts at full length. It shares no code with Paceline's pacer, so it does not move when
    that one changes. Like any pacer, it is bound by where vLLM cuts a Mamba model's chunks.
    """

    LEAST_CHUNK_TOKENS = 16

    def __init__(self, engine: ModelledEngine, gap_ms: float = GAP_MS) -> None:
        self._planned_ms = gap_ms / NormalDist(1, NOISE).inv_cdf(REQUIRED_SHARE)
        self._cost, self._scheduler = engine.device.cost, engine.scheduler
        self._most_tokens = engine.scheduler.max_num_scheduled_tokens
        # Engines with the same flags share one config.
        engine.scheduler.scheduler_config = copy.copy(engine.scheduler.scheduler_config)
        self._schedule_in_vllm = engine.scheduler.schedule
        engine.scheduler.schedule = self._schedule

    def _schedule(self, *arguments: Any) -> SchedulerOutput:
        scheduler = self._scheduler
        starts = [r.num_computed_tokens for r in scheduler.running if r.is_prefill_chunk]
        scheduler.max_num_scheduled_tokens = self._most_tokens
        if starts or scheduler.waiting:
            decodes = [r for r in scheduler.running if not r.is_prefill_chunk]
            drafts = sum(len(request.spec_token_ids) for request in decodes)
            context_tokens = sum(request.num_computed_tokens for request in decodes)
            start = max(starts, default=0)

            def step_ms(tokens: int) -> float:
                pairs = attention_pairs(start, tokens)
                shape = StepShape(tokens, len(decodes), context_tokens, pairs)
                return self._cost.step_ms(shape, drafts, scheduler.num_spec_tokens)

            sizes = range(self.LEAST_CHUNK_TOKENS, self._most_tokens - len(decodes) - drafts)
            chunk = sizes[max(bisect_right(sizes, self._planned_ms, key=step_ms) - 1, 0)]
            scheduler.max_num_scheduled_tokens = len(decodes) + drafts + chunk
            # This is what lets vLLM cut a chunk that is smaller than a Mamba block.
            scheduler.scheduler_config.long_prefill_token_threshold = chunk
        return self._schedule_in_vllm(*arguments)


class InformedRanks:
    """The same baseline for ranks that step together. It knows what each has in the next step.

    Their prompts get all of the step that they can use, the shortest first.
    """

    def __init__(self, replica: ModelledRanks, gap_ms: float) -> None:
        self._planned_ms = gap_ms / NormalDist(1, NOISE).inv_cdf(REQUIRED_SHARE)
        self._profile, self._schedulers = replica.profile, [r.scheduler for r in replica.ranks]
        self._step_in_vllm = replica.step
        replica.step = self._step  # type: ignore[method-assign]

    def _step(self) -> list[EngineCoreOutput]:
        shapes, prompts = {}, []
        for number, scheduler in enumerate(self._schedulers):
            decodes = [r.num_computed_tokens for r in scheduler.running if not r.is_prefill_chunk]
            shapes[number] = StepShape(0, len(decodes), sum(decodes))
            scheduler.max_num_scheduled_tokens = len(decodes)
            if own := [*(r for r in scheduler.running if r.is_prefill_chunk), *scheduler.waiting]:
                left = sum(r.num_tokens - r.num_computed_tokens for r in own)
                prompts.append((left, own[0].num_computed_tokens, number))
        for left, start, number in sorted(prompts):
            options = [
                shapes[number]._replace(prefill_tokens=tokens, pairs=attention_pairs(start, tokens))
                for tokens in range(min(left, self._profile.chunk_size) + 1)
            ]
            others = [shape for n, shape in shapes.items() if n != number and any(shape)]
            fitting = bisect_right(options, self._planned_ms, 1, key=partial(self._step_ms, others))
            shapes[number] = options[fitting - 1]
            self._schedulers[number].max_num_scheduled_tokens += fitting - 1
        return self._step_in_vllm()

    def _step_ms(self, others: list[StepShape], shape: StepShape) -> float:
        return self._profile.step_ms([shape, *others])


class PaceLoad:
    """Keeps a number of streams going on an engine, and sends it long prompts at fixed times."""

    def __init__(self, engine: ModelledEngine | ModelledRanks) -> None:
        self._engine = engine
        self._steps = engine.record_device_steps()
        self._chance = random.Random(0)
        self._numbers = itertools.count()
        self._streams: set[str] = set()
        self._unfinished_prompts: set[str] = set()

    def run_phase(self, streams: int, prompts: int) -> Phase:
        """Raises the number of streams, and sends the first long prompt once they all decode."""
        engine = self._engine
        while len(self._streams) < streams:
            self._add_stream()
        while not all(engine.requests[name].num_output_tokens for name in self._streams):
            self._step(Phase())
        phase = Phase()
        for number in range(1, prompts + 1):
            self._unfinished_prompts.add(self._add(PROMPT_TOKENS, max_tokens=1))
            phase.prefill_tokens += PROMPT_TOKENS
            while phase.elapsed_ms < number * PROMPT_EVERY_MS:
                self._step(phase)
        while self._unfinished_prompts:
            if phase.elapsed_ms > 10 * prompts * PROMPT_EVERY_MS:
                raise RuntimeError(f"Long prompts beside {streams} streams are not being finished.")
            self._step(phase)
        return phase

    def _step(self, phase: Phase) -> None:
        requests, prompts = self._engine.requests, self._unfinished_prompts
        prefilling = any(requests[name].num_computed_tokens < PROMPT_TOKENS for name in prompts)
        outputs = self._engine.step()
        for step in self._steps:
            phase.elapsed_ms += step.elapsed_ms
            if prefilling:
                phase.prefill_ms += step.elapsed_ms
                phase.prefill_tokens += sum(n for k, n in step.chunks.items() if k not in prompts)
            if prompts & step.chunks.keys():
                phase.steps_ms.append(step.elapsed_ms)
        self._steps.clear()
        for output in outputs:
            if output.request_id in prompts:
                prompts.remove(output.request_id)
                continue
            phase.streamed_tokens += len(output.new_token_ids)
            if output.finished:
                self._streams.remove(output.request_id)
                self._add_stream()

    def _add_stream(self) -> None:
        answer_tokens = self._chance.randint(*STREAM_ANSWER_TOKENS)
        self._streams.add(self._add(STREAM_PROMPT_TOKENS, answer_tokens))

    def _add(self, prompt_tokens: int, max_tokens: int) -> str:
        name = str(next(self._numbers))
        prompt = random.Random(name).choices(range(1000, 40_000), k=prompt_tokens)
        self._engine.add(name, prompt, max_tokens)
        return name


def measure(
    informed: bool, gap_ms: float = GAP_MS, prompts: int = PROMPTS_PER_PHASE, **device: Any
) -> list[Phase]:
    """One cold replica through every phase, under the informed pacer or under Paceline's."""
    engine: ModelledEngine | ModelledRanks
    if device["profile"].ranks > 1:
        engine = ModelledRanks(paced=not informed, gap_ms=gap_ms, **device)
        if informed:
            InformedRanks(engine, gap_ms)
    else:
        engine = ModelledEngine(paced=not informed, gap_ms=gap_ms, **device)
        if informed:
            InformedPacer(engine, gap_ms)
    load = PaceLoad(engine)
    return [load.run_phase(streams, prompts) for streams in STREAMS]


def _describe(phase: Phase, gap_ms: float) -> str:
    return (
        f"{share_within_gap([phase], gap_ms):.1%} of {len(phase.steps_ms)} steps within the gap, "
        f"longest {max(phase.steps_ms):.0f} ms, prefill {prefill_tokens_per_s([phase]):,.0f} and "
        f"streams {1000 * phase.streamed_tokens / phase.elapsed_ms:,.0f} tokens/s"
    )


def _compare_harder(name: str, gap_ms: float, changes: dict[str, Any]) -> str:
    ours, informed = (
        measure(informed, gap_ms, HARDER_PROMPTS_PER_PHASE, **preset(name) | changes)
        for informed in (False, True)
    )
    return (
        f"{share_within_gap(ours, gap_ms):.1%} of steps within the gap "
        f"(informed: {share_within_gap(informed, gap_ms):.1%}), "
        f"longest {max(max(phase.steps_ms) for phase in ours):.0f} ms, "
        f"use {prefill_tokens_per_s(ours) / prefill_tokens_per_s(informed):.2f}"
    )


def run() -> Results:
    cases, notes = {}, []
    devices = {name: (GAP_MS, preset(name)) for name in PRESETS}
    devices["ranks"] = RANKS_GAP_MS, {"profile": WIDE.profile, "noise": NOISE}
    for name, (gap_ms, device) in devices.items():
        ours, informed = (measure(informed, gap_ms, **device) for informed in (False, True))
        share, unit = share_within_gap(ours, gap_ms), "share of prefill steps within the gap"
        cases[name] = Case(share, REQUIRED_SHARE, unit, "modelled GPU", higher_is_better=True)
        speeds = prefill_tokens_per_s(ours), prefill_tokens_per_s(informed)
        cases[f"{name}-use"] = Case(
            *speeds, "prefill tokens/s", "modelled GPU", higher_is_better=True
        )
        for streams, our_phase, its_phase in zip(STREAMS, ours, informed, strict=True):
            notes.append(f"{name}, {streams} streams, Paceline: {_describe(our_phase, gap_ms)}.")
            notes.append(f"{name}, {streams} streams, informed: {_describe(its_phase, gap_ms)}.")
    notes += [f"{title}: {_compare_harder(*setting)}." for title, setting in HARDER.items()]
    notes.append(
        "Step times rest on kernel timings measured by NVIDIA. Paceline has not run on these GPUs."
    )
    return Results(cases, notes)
