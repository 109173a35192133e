"""Works out from their names which columns hold the time, the lengths and the rest."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cluster.planning.traces.cells import parse_number
from cluster.planning.traces.rows import Row, TraceError

_UNIT = (
    r"(in)?(?P<unit>s|secs?|seconds|ms|millis|milliseconds|us|microseconds|ns|nanoseconds)?(utc)?"
)
_UNITS = {"s": "s", "ms": "ms", "mil": "ms", "us": "us", "mic": "us", "n": "ns"}
_LENGTH = r"(tokens?|toks|len|length|size|tokencount)"
_INPUT = r"input|in|prompt|context|prefill"
_OUTPUT = r"output|out|generated|completion|decode|response"

# The names of each role, from most to least preferred, in lower case and with only their letters.
_NAMES = {
    "time": [
        rf"(arrival|arrived(at)?|(arrival|request|start)?(time|timestamp)|t|ts|date(time)?){_UNIT}",
        rf"(requeststart(time)?|started(at)?|received(at)?){_UNIT}",
        rf"created(at)?{_UNIT}",
    ],
    "input length": [
        "inputsequencelength",
        rf"(num|n)?({_INPUT}|request(?=tokens)){_LENGTH}?|isl",
    ],
    "output length": ["outputsequencelength", rf"(num|n)?({_OUTPUT}){_LENGTH}?|osl"],
    "cached tokens": [
        rf"(num|n)?((input|prompt)?cached(input|prompt)?{_LENGTH}|(input|prompt)tokenscached)",
        r"cacheread(input)?tokens",
        r"(prompt)?cachehittokens",
    ],
    "cache writes": ["cachecreationinputtokens"],
    "hash ids": ["(block)?hashids"],
    "tenant": ["tenant", "tenantname", "tenantid"],
    "class": ["serviceclass", "class", "servicetier"],
}
REQUIRED = "time", "input length", "output length"
# A table of sessions has `pause` in place of a time, and a request log has `total`.
_SESSION_NAMES = {
    "session": "session",
    "sessionid": "session",
    "pausems": "pause",
    "totalms": "total",
    "sharedtokens": "shared tokens",
    "systemprompt": "system prompt",
    "systemtokens": "system tokens",
}
# Logs also use these names for the text itself.
_MAY_BE_TEXT = re.compile(f"{_INPUT}|{_OUTPUT}")


class _Match(NamedTuple):
    rank: tuple[bool, bool, int, int]
    """Lower is better: top-level keys, then `usage`, then the preferred name, then less nesting."""
    unit: str | None


@dataclass(frozen=True)
class Columns:
    """How to read the rows that have one set of column names."""

    index: dict[str, int]
    """By role."""
    time_unit: str | None
    """The unit that the time column's name gives."""
    input_excludes_cache: bool
    """Anthropic's `input_tokens` counts only what was neither read from nor written to cache."""
    ignored: list[str]
    model: int | None
    """The index of the column that names each request's model."""


def is_header(names: Sequence[str]) -> bool:
    # No header has names this long, and a line of prose would fill the cache of `_match`.
    names = [name for name in names if len(name) < 200]
    roles = REQUIRED[1:] if "pause" in session_columns(names) else REQUIRED
    return all(any(_match(role, name) for name in names) for role in roles)


def session_columns(names: Sequence[str]) -> dict[str, int]:
    """By role."""
    roles = (_SESSION_NAMES.get(_letters(name)) for name in names)
    return {role: n for n, role in enumerate(roles) if role}


def find_columns(row: Row) -> Columns:
    index = {role: n for role in _NAMES if (n := _best_column(role, row)) is not None}
    leaves = {role: _letters(row.names[n].rpartition(".")[2]) for role, n in index.items()}
    input_excludes_cache = leaves.get("input length") == "inputtokens" and (
        leaves.get("cached tokens") == "cachereadinputtokens"
        or ("cache writes" in leaves and "cached tokens" not in leaves)
    )
    if not input_excludes_cache:
        index.pop("cache writes", None)
    time = _match("time", row.names[index["time"]]) if "time" in index else None
    used = {_without_wrapper(row.names[n]) for n in index.values()}
    ignored = [name for name in map(_without_wrapper, row.names) if name and name not in used]
    model = next((n for n, name in enumerate(row.names) if _letters(name) == "model"), None)
    return Columns(index, time.unit if time else None, input_excludes_cache, ignored, model)


def _best_column(role: str, row: Row) -> int | None:
    found = [(match.rank, n) for n, name in enumerate(row.names) if (match := _match(role, name))]
    if len(found) > 1:
        found = [(rank, n) for rank, n in found if not _holds_text(row.names[n], row.values[n])]
    found.sort()
    if len(found) > 1 and found[0][0] == found[1][0]:
        first, second = (row.names[n] for _, n in found[:2])
        raise TraceError(f"both {first!r} and {second!r} could be the {role}; keep one")
    return found[0][1] if found else None


def _holds_text(name: str, value: object) -> bool:
    may_be_text = _MAY_BE_TEXT.fullmatch(_letters(name.rpartition(".")[2]))
    return bool(may_be_text) and parse_number(str(value)) is None


@functools.lru_cache(maxsize=4096)
def _match(role: str, name: str) -> _Match | None:
    """Tries the whole name, and then the last key of a path such as `usage.prompt_tokens`."""
    *parents, leaf = name.removesuffix(".value").split(".")
    for text, depth in (name, 0), (leaf, len(parents)):
        for preference, pattern in enumerate(_NAMES[role]):
            if match := re.fullmatch(pattern, _letters(text)):
                rank = depth > 0, depth > 0 and "usage" not in parents, preference, depth
                return _Match(rank, _unit(text, match.groupdict().get("unit")))
    return None


def _unit(name: str, spelling: str | None) -> str | None:
    # The s of "timestamps" is a plural.
    if not spelling or re.search(r"(time|stamp|arrival)s$", name, re.IGNORECASE):
        return None
    return next(unit for start, unit in _UNITS.items() if spelling.startswith(start))


def _letters(name: str) -> str:
    # The micro sign, the Greek mu, and the micro sign of a file that is not UTF-8.
    return re.sub("[^a-z]", "", re.sub("[\u00b5\u03bc\ufffd](?=s)", "u", name.lower()))


def _without_wrapper(name: str) -> str:
    """AIPerf writes each metric as an object with a value and a unit."""
    return re.sub(r"\.(value|unit)$", "", name)
