"""Reads one trace file into a workload, with notes on all that was assumed or left out."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cluster.planning.traces.collector import ANY_REQUEST, Collector, Served
from cluster.planning.traces.objects import is_json, json_rows
from cluster.planning.traces.rows import Row, TraceError, locate
from cluster.planning.traces.tables import table_rows
from cluster.planning.traces.text import read_pieces
from cluster.planning.traces.times import NUMBERS
from cluster.planning.traces.units import MS_PER_UNIT, UNIX_MS, infer_unit
from scheduler.simulation.workload import MIN_SPAN_TOKENS, Request, Workload

__all__ = ["Trace", "TraceError", "read_trace"]

# A file of the wrong kind is refused after this many rows, rather than at its end.
GIVE_UP_AFTER_ROWS = 10_000
NAMES_SHOWN = 20


@dataclass(frozen=True)
class Trace:
    workload: Workload
    time_unit: str
    """How the time column was read: a unit, "dates" or "times of day"."""
    dropped: int
    """Rows that were left out, for any reason."""
    notes: list[str]


def read_trace(
    path: Path,
    *,
    first: int | None = None,
    time_unit: str | None = None,
    hash_block: int | None = None,
    rows_win: bool = False,
    served: Served = ANY_REQUEST,
) -> Trace:
    """A file's requests in order of arrival, or those of its `first` rows.

    With `rows_win`, `hash_block` applies only if the rows do not show their own block size.
    """
    notes: list[str] = []
    collected = Collector(str(path.resolve()), served)
    try:
        for row in itertools.islice(rows_of(path, notes), first):
            collected.add(row)
            if collected.unusable == collected.rows == GIVE_UP_AFTER_ROWS:
                break
        _require_requests(collected)

        prompts, block_tokens = np.asarray(collected.prompts), None
        if collected.hash_ids:
            block_tokens, note = collected.hash_ids.block_size(prompts, hash_block, rows_win)
            notes.append(note)
        times_ms, time_unit = _times_ms(collected, time_unit, block_tokens, notes)
        collected.require_few_unusable()
    except TraceError as error:
        raise TraceError(f"{path}: {error}.") from None

    workload = _workload(collected, times_ms, block_tokens)
    notes += _notes(collected, workload, block_tokens)
    return Trace(workload, time_unit, collected.rows - len(workload.requests), notes)


def rows_of(path: Path, notes: list[str]) -> Iterator[Row]:
    pieces = read_pieces(path)
    head = "".join(itertools.islice(pieces, 2))
    pieces = itertools.chain([head], pieces)
    return json_rows(pieces, notes) if is_json(head) else table_rows(pieces)


def _require_requests(collected: Collector) -> None:
    collected.require_few_unusable()
    if not collected.rows:
        raise TraceError("it has no requests")
    if not collected.prompts:
        raise TraceError(f"no request is left to simulate: {'; '.join(_left_out(collected))}")


def _times_ms(
    collected: Collector, unit: str | None, block_tokens: int | None, notes: list[str]
) -> tuple[NDArray[np.float64], str]:
    """Each request's time, or NaN if it is unusable, and how the column was read."""
    times = collected.times.finish()
    if collected.times.kind != NUMBERS:
        return times, collected.times.kind
    if not unit and len(collected.named_units) > 1:
        raise TraceError("its rows name different units of time; give them all one time column")
    unit = unit or next(iter(collected.named_units))
    if not unit:
        unit, assumption = infer_unit(times, collected.has_hash_column, block_tokens)
        notes += [assumption] if assumption else []

    times_ms = times * MS_PER_UNIT[unit]
    # One zero among Unix times would stretch the trace over decades.
    strays = np.flatnonzero((times_ms < UNIX_MS[0]) | (times_ms > UNIX_MS[1]))
    if 0 < len(strays) < len(times) / 2:
        stray = locate(collected.lines[strays[0]], f"{times[strays[0]]:.0f}")
        collected.count_unusable(f"{stray} is not a Unix time in {unit} like the rest", len(strays))
        times_ms[strays] = np.nan
    return times_ms, unit


def _workload(
    collected: Collector, times_ms: NDArray[np.float64], block_tokens: int | None
) -> Workload:
    keys: Iterable[tuple[int, ...]] = itertools.repeat(())
    if block_tokens:
        keys = collected.hash_ids.prefix_keys(np.asarray(collected.prompts), block_tokens)
    # Requests with the same length share one integer object, to save memory.
    counts = {n: n for n in itertools.chain(collected.prompts, collected.outputs, collected.cached)}
    rows = zip(
        map(float, times_ms - np.nanmin(times_ms)),
        collected.prompts,
        collected.outputs,
        keys,
        collected.tenants,
        collected.classes,
        collected.cached,
        strict=False,
    )
    requests = [
        Request(
            arrival_ms,
            counts[prompt],
            counts[output],
            prefix_keys,
            tenant=tenant,
            service_class=service_class,
            cached_tokens=0 if block_tokens else counts[cached],
        )
        for arrival_ms, prompt, output, prefix_keys, tenant, service_class, cached in rows
        if not math.isnan(arrival_ms)
    ]
    requests.sort(key=attrgetter("arrival_ms"))
    if not block_tokens:
        return Workload(requests)
    return Workload(requests, block_tokens).with_spans_of(max(block_tokens, MIN_SPAN_TOKENS))


def _left_out(collected: Collector) -> Iterator[str]:
    if collected.unusable:
        rows = _count(collected.unusable, "unusable row")
        yield f"left out {rows}. The first: {collected.first_fault}"
    if collected.failed:
        requests = _count(collected.failed, "request")
        yield f"left out {requests} that failed, or had no prompt or no output"
    if collected.oversized:
        requests = _count(collected.oversized, "request")
        share = collected.oversized / (collected.oversized + len(collected.prompts))
        yield f"left out {requests} ({share:.1%}) longer than {collected.served.bound}"
    if collected.for_others:
        yield f"left out {_count(collected.for_others, 'request')} for the config's other models"


def _notes(collected: Collector, workload: Workload, block_tokens: int | None) -> Iterator[str]:
    yield from _left_out(collected)
    arrivals_ms = np.fromiter(map(attrgetter("arrival_ms"), workload.requests), float)
    if not (arrivals_ms % 1000).any() and len(np.unique(arrivals_ms)) < len(arrivals_ms) / 2:
        yield "its times are whole seconds, so each second's requests arrive as one burst"
    if cached_tokens := sum(collected.cached):
        share = cached_tokens / sum(collected.prompts)
        yield (
            "its cached tokens are ignored, because its hash ids say what is shared"
            if block_tokens
            else f"{share:.0%} of its prompt tokens were cached, and no policy prefills those"
        )
    if tenants := set(collected.tenants) - {""}:
        yield f"it has {_count(len(tenants), 'tenant')}"
    if classes := sorted(set(collected.classes) - {""}):
        yield f"its service classes are {_listed(classes)}"
    if collected.ignored:
        yield f"ignored the columns {_listed(list(collected.ignored))}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _listed(names: list[str]) -> str:
    shown = [name[:80] if name.isprintable() else ascii(name[:80]) for name in names[:NAMES_SHOWN]]
    more = len(names) - len(shown)
    return ", ".join(shown) + (f" and {more:,} more" if more else "")
