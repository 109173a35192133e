"""Reads request traces: Azure's CSV, Mooncake's JSONL, and plain tables of time and lengths."""

import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from cluster.planning.traces.cells import Cell, times_ms, token_count
from cluster.planning.traces.tables import Row, TableError, read_rows
from scheduler.simulation.workload import Request, Workload

MAX_REQUEST_TOKENS = 131_072
# Each of Mooncake's `hash_ids` names this many tokens.
HASH_BLOCK_TOKENS = 512

_LENGTH = r"(tokens?|toks|len|length|size|tokencount)?"
_COLUMNS = {
    "time": r"(arrival|arrived(at)?|(arrival|request|start)?(time|timestamp)|t|ts|date(time)?)"
    r"(in)?(?P<unit>s|secs?|seconds|ms|millis|milliseconds|us|microseconds|ns|nanoseconds)?(utc)?",
    "input length": rf"(num|n)?(input|in|prompt|context|prefill|request(?=tokens)){_LENGTH}|isl",
    "output length": rf"(num|n)?(output|out|generated|completion|decode|response){_LENGTH}|osl",
    "prefix": r"hashids",
}
_REQUIRED = "time", "input length", "output length"
_UNITS = {"s": "s", "ms": "ms", "mil": "ms", "us": "us", "mic": "us", "n": "ns"}


class TraceError(ValueError):
    """A trace that cannot be read with certainty, and why."""


@dataclass(frozen=True)
class Trace:
    workload: Workload
    time_unit: str
    """How the time column was read."""
    dropped: int
    """Requests with no prompt, no output, or more than `MAX_REQUEST_TOKENS`."""


def read_trace(
    path: Path,
    *,
    first: int | None = None,
    time_unit: str | None = None,
    hash_block: int | None = None,
) -> Trace:
    """A file's requests in order of arrival, or those of its `first` rows."""
    try:
        return _trace(
            read_rows(path, _is_header)[:first],
            str(path.resolve()),
            time_unit,
            hash_block or HASH_BLOCK_TOKENS,
        )
    except TableError as error:
        raise TraceError(f"{path}: {error}.") from None


def _trace(rows: Sequence[Row], source: str, time_unit: str | None, block: int) -> Trace:
    if not rows:
        raise TableError("it has no requests")
    cells = [_cells(row) for row in rows]
    header = _columns(tuple(rows[0].cells))
    is_mooncake = "prefix" in header
    arrivals_ms, time_unit = times_ms(
        [row["time"] for row in cells],
        time_unit or _unit_in(header["time"]),
        usual_unit="ms" if is_mooncake else "s",
    )
    start_ms = min(arrivals_ms)
    requests = []
    for arrival_ms, row in zip(arrivals_ms, cells, strict=True):
        prompt, output = token_count(row["input length"]), token_count(row["output length"])
        if prompt and output and prompt + output <= MAX_REQUEST_TOKENS:
            hash_ids = re.findall(r"[\w-]+", row["prefix"].text) if "prefix" in row else []
            keys = _chained(source, hash_ids[: prompt // block])
            requests.append(Request(arrival_ms - start_ms, prompt, output, keys))
    if not requests:
        raise TableError(
            f"no request has a prompt, an output and at most {MAX_REQUEST_TOKENS:,} tokens"
        )
    requests.sort(key=lambda request: request.arrival_ms)
    return Trace(Workload(requests, block), time_unit, len(rows) - len(requests))


def _chained(source: str, hash_ids: Iterable[str]) -> tuple[int, ...]:
    """Keys that match only after equal prefixes, and never those of another file."""
    keys = itertools.accumulate(hash_ids, lambda key, id_: hash((key, id_)), initial=hash(source))
    return tuple(keys)[1:]


def _cells(row: Row) -> dict[str, Cell]:
    columns = _columns(tuple(row.cells))
    texts = {role: row.cells[name] for role, name in columns.items()}
    cells = {role: Cell(row.line, str(v).strip()) for role, v in texts.items() if v is not None}
    for role in _REQUIRED:
        if role not in cells or not cells[role].text:
            raise TableError(f"line {row.line} has no {role}")
    return cells


def _is_header(names: Sequence[str]) -> bool:
    return all(any(_match(role, name) for name in names) for role in _REQUIRED)


@functools.lru_cache(maxsize=64)
def _columns(names: tuple[str, ...]) -> dict[str, str]:
    """Which column plays each role."""
    columns = {}
    for role in _COLUMNS:
        found = [name for name in names if _match(role, name)]
        if len(found) > 1:
            raise TableError(f"both {found[0]!r} and {found[1]!r} could be the {role}; keep one")
        if found:
            columns[role] = found[0]
    return columns


def _match(role: str, name: str) -> re.Match[str] | None:
    return re.fullmatch(_COLUMNS[role], re.sub("[^a-z]", "", name.lower().replace("µ", "u")))


def _unit_in(time_column: str) -> str | None:
    match = _match("time", time_column)
    # The s of "timestamps" is a plural.
    if not match or not match["unit"] or re.search(r"(time|stamp|arrival)s$", time_column, re.I):
        return None
    return next(unit for start, unit in _UNITS.items() if match["unit"].startswith(start))
