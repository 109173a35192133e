"""The benchmarks' workloads, from the public traces in the folder `PACELINE_TRACES`."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import psutil

from benchmarks.harness.results import Case, Results
from cluster.planning.profiles import A100_40, H100
from cluster.planning.traces.reader import TraceError, read_trace
from scheduler.simulation.capacity import Policy, Scenario
from scheduler.simulation.cluster import Paceline
from scheduler.simulation.scoring import Score
from scheduler.simulation.workload import Request, Workload

NAMES = "chat", "long", "blend", "mixed"
AZURE = "AzureLLMInferenceTrace_conv.csv"
MOONCAKE = "mooncake_conversation.jsonl"

T = TypeVar("T")


@dataclass(frozen=True)
class Capacity:
    policy: Policy
    rate_rps: float
    by_tenth: list[float]
    refused: int

    def __str__(self) -> str:
        tenths = " ".join(f"{100 * share:.1f}" for share in self.by_tenth)
        return f"{self.policy}; {self.refused} refused; % good by tenth of prompt length: {tenths}"


@functools.cache
def scenario(name: str) -> Scenario:
    if name == "chat":
        return Scenario(_read(AZURE), [H100] * 8)
    if name == "long":
        return Scenario(_read(MOONCAKE, 4000), [H100] * 8)
    blend = _read(AZURE, 9000).blended(_read(MOONCAKE, 1000))
    return Scenario(blend, {"blend": [H100] * 8, "mixed": [H100] * 4 + [A100_40] * 4}[name])


def scaled_blend(requests: int, shrink_prompts: int, shrink_outputs: int, longest: int) -> Workload:
    """Part of `blend`, from the middle, where its two traces are both in full flow."""
    blend = scenario("blend").workload
    span_tokens, start = blend.span_tokens // shrink_prompts, len(blend.requests) // 2
    scaled = (
        Request(
            request.arrival_ms,
            math.ceil(request.prompt_tokens / shrink_prompts),
            math.ceil(request.output_tokens / shrink_outputs) + 1,
            request.prefix_keys,
        )
        for request in blend.requests[start:]
    )
    fitting = (r for r in scaled if r.prompt_tokens + r.output_tokens < longest)
    return Workload(list(itertools.islice(fitting, requests)), span_tokens)


def capacity(name: str, policy: Policy, near_rps: float | None = None) -> Capacity:
    scores: dict[float, Score] = {}
    rate_rps = replace(scenario(name), on_run=scores.__setitem__).capacity_rps(policy, near_rps)
    if not rate_rps:
        return Capacity(policy, 0.0, [], 0)
    score = scores[rate_rps]
    return Capacity(policy, rate_rps, score.attainment_by_tenth(), score.refused)


def compare(baseline: Callable[[str], Capacity]) -> Results:
    """Paceline's capacity on each workload, beside a baseline's."""
    cases, notes = {}, []
    for name, (ours, theirs) in for_each(functools.partial(_both, baseline)).items():
        cases[name] = Case(ours.rate_rps, theirs.rate_rps, "requests/s", "simulated", True)
        limit_rps = scenario(name).limit_rps
        notes += [
            f"{name}: {ours.rate_rps / limit_rps:.0%} of the steady-state limit, {limit_rps:.4g}",
            f"  ours: {ours}",
            f"  baseline: {theirs}",
        ]
    return Results(cases, notes)


def _both(baseline: Callable[[str], Capacity], name: str) -> tuple[Capacity, Capacity]:
    return capacity(name, Paceline()), baseline(name)


def for_each(measure: Callable[[str], T], names: Iterable[str] = NAMES) -> dict[str, T]:
    """`measure` of each workload, on as many cores as this process may use."""
    names = list(names)
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count()
    if not cores or cores == 1:
        return {name: measure(name) for name in names}
    with ProcessPoolExecutor(min(cores, len(names))) as pool:
        return dict(zip(names, pool.map(measure, names), strict=True))


def _read(file_name: str, first: int | None = None) -> Workload:
    folder = os.environ.get("PACELINE_TRACES")
    if not folder:
        raise SystemExit(
            f"Set PACELINE_TRACES to a folder with {AZURE} and {MOONCAKE}. "
            "docs/simulate.md says where to download them."
        )
    try:
        return read_trace(Path(folder) / file_name, first=first).workload
    except TraceError as error:
        raise SystemExit(str(error)) from None
