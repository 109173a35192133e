"""Loads the traces of one simulation as a single workload, with notes on how each was read."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cluster.planning.traces.collector import ANY_REQUEST, Served
from cluster.planning.traces.reader import TraceError, read_trace
from scheduler.simulation.workload import Workload


class LoadedTraces(NamedTuple):
    workload: Workload
    notes: list[str]
    """What was assumed, ignored or left out in reading the traces."""


def load_traces(
    paths: Sequence[Path],
    *,
    first: int | None = None,
    time_unit: str | None = None,
    hash_block: int | None = None,
    served: Served = ANY_REQUEST,
) -> LoadedTraces:
    """Reads each trace, stretches it to the first one's duration, and merges them."""
    workloads, notes = [], []
    for path in paths:
        # One --hash-block cannot be right for several traces with different block sizes.
        trace = read_trace(
            path,
            first=first,
            time_unit=time_unit,
            hash_block=hash_block,
            rows_win=len(paths) > 1,
            served=served,
        )
        workload = trace.workload
        if workload.duration_ms <= 0:
            raise TraceError(f"{path}: all its requests arrive at one instant, so it has no rate.")
        workloads.append(workload)
        notes.append(
            f"{path.name}: {len(workload.requests):,} requests "
            f"in {workload.duration_ms / 1000:,.1f} s (times read as {trace.time_unit})"
        )
        notes += [f"{path.name}: {note}" for note in trace.notes]
    workload, *others = workloads
    return LoadedTraces(workload.blended(*others) if others else workload, notes)
