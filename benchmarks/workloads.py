"""The four simulated workloads, from the public traces in the folder `PACELINE_TRACES`."""

import functools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

import psutil

from cluster.profiles import A100_40, H100
from cluster.traces import TraceError, read_trace
from scheduler.simulation.capacity import Scenario
from scheduler.simulation.workload import Workload

NAMES = "chat", "long", "blend", "mixed"
AZURE = "AzureLLMInferenceTrace_conv.csv"
MOONCAKE = "mooncake_conversation.jsonl"

T = TypeVar("T")


@functools.cache
def scenario(name: str) -> Scenario:
    if name == "chat":
        return Scenario(_read(AZURE), [H100] * 8)
    if name == "long":
        return Scenario(_read(MOONCAKE, 4000), [H100] * 8)
    blend = _read(AZURE, 9000).blended(_read(MOONCAKE, 1000))
    return Scenario(blend, {"blend": [H100] * 8, "mixed": [H100] * 4 + [A100_40] * 4}[name])


def for_each(measure: Callable[[str], T], names: Iterable[str] = NAMES) -> dict[str, T]:
    """`measure` of each workload, on as many cores as this process may use."""
    names = list(names)
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count()
    with ProcessPoolExecutor(min(cores or 1, len(names))) as pool:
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
