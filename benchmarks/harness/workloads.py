"""The benchmarks' workloads, from the public traces in the folder `PACELINE_TRACES`."""

import functools
import itertools
import math
import os
from pathlib import Path

from benchmarks.harness.devices import DENSE_A100, DEVICES, WIDE
from cluster.planning.checkpoint import EstimatorError
from cluster.planning.traces.reader import TraceError, read_trace
from scheduler.simulation.judging.capacity import Scenario
from scheduler.simulation.workload import Request, Workload
from scheduler.targets import Targets

AZURE = "AzureLLMInferenceTrace_conv.csv"
MOONCAKE = "mooncake_conversation.jsonl"

_DENSE, _MOE = [DEVICES["dense"]] * 8, [DEVICES["moe"]] * 8
_TRAFFIC_AND_FLEET = {
    "chat": ("chat", _DENSE),
    "long": ("long", _DENSE),
    "blend": ("blend", _DENSE),
    "mixed": ("blend", _DENSE[:4] + [DENSE_A100] * 4),
    "moe-chat": ("chat", _MOE),
    "moe-blend": ("blend", _MOE),
}
NAMES = tuple(_TRAFFIC_AND_FLEET)
# Each is a case by its own name, and another with this ending, judged by a stream's mean gap.
MEAN_GAP = "-mean-gap"
CASES = tuple(name + ending for name in NAMES for ending in ("", MEAN_GAP))
# The cases of `wide`, with their traffic. A step of many ranks is slow to simulate, so each has
# only this many of its first requests.
WIDE_CASES = {"wide-chat": ("chat", 9000), "wide-blend": ("blend", 4000)}
WIDE_REPLICAS, WIDE_GAP_MS = 4, 100.0


@functools.cache
def traffic(name: str) -> Workload:
    """The requests of `chat`, `long` or `blend`."""
    if name == "chat":
        return _read(AZURE)
    if name == "long":
        return _read(MOONCAKE, 4000)
    return _read(AZURE, 9000).blended(_read(MOONCAKE, 1000))


def scenario(case: str) -> Scenario:
    if case in WIDE_CASES:
        name, requests = WIDE_CASES[case]
        workload = Workload(traffic(name).requests[:requests], traffic(name).span_tokens)
        return Scenario(workload, [WIDE.profile] * WIDE_REPLICAS, Targets(WIDE_GAP_MS))
    name, devices = _TRAFFIC_AND_FLEET[case.removesuffix(MEAN_GAP)]
    try:
        fleet = [device.profile for device in devices]
    except EstimatorError as error:
        raise SystemExit(str(error)) from None
    return Scenario(traffic(name), fleet, mean_gap=case.endswith(MEAN_GAP))


def scaled_blend(requests: int, shrink_prompts: int, shrink_outputs: int, longest: int) -> Workload:
    """Part of `blend`, from the middle, where its two traces are both in full flow."""
    blend = traffic("blend")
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


def trace_path(file_name: str) -> Path:
    if not (folder := os.environ.get("PACELINE_TRACES")):
        raise SystemExit(
            f"Set PACELINE_TRACES to a folder with {file_name}. "
            "docs/simulate.md says where to download it."
        )
    return Path(folder) / file_name


def _read(file_name: str, first: int | None = None) -> Workload:
    try:
        return read_trace(trace_path(file_name), first=first).workload
    except TraceError as error:
        raise SystemExit(str(error)) from None
