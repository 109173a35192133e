"""Works out the unit of times that are bare numbers, and says on what evidence."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cluster.planning.traces.rows import TraceError

MS_PER_UNIT = {"s": 1e3, "ms": 1.0, "us": 1e-3, "ns": 1e-6}
# Unix times in the years 1998 to 2096. Only one unit can put a number in this range.
UNIX_MS = 9e11, 4e12
# Spreadsheets count days from 1900. These are the years 2009 to 2064.
_SPREADSHEET_DAYS = 40_000, 60_000
# The rates of a believable trace. The range is wider than 1,000 times, so both seconds and
# milliseconds can fit, and then the rate is no evidence for either.
_BELIEVABLE_RPS = 0.05, 500
# Public traces with hash ids, by the tokens in an id and whether their times are whole numbers.
_KNOWN_LAYOUTS = {(512, True): ("ms", "Mooncake"), (16, False): ("s", "Qwen-Bailian")}


class TimeUnit(NamedTuple):
    name: str
    assumption: str = ""
    """What to tell the user, if the file does not prove the unit."""


def infer_unit(times: NDArray[np.float64], has_hash_ids: bool, hash_block: int | None) -> TimeUnit:
    typical, earliest, latest = float(np.median(times)), float(times.min()), float(times.max())
    for name, ms in MS_PER_UNIT.items():
        if UNIX_MS[0] < typical * ms < UNIX_MS[1]:
            return TimeUnit(name)
    if _SPREADSHEET_DAYS[0] < earliest <= latest < min(earliest + 31, _SPREADSHEET_DAYS[1]):
        raise TraceError(
            f"the time {earliest:g} could be a spreadsheet's day number; "
            "save the column as dates, or give its unit with --time-unit"
        )
    if earliest == latest:
        return TimeUnit("s")

    rate = len(times) / (latest - earliest)
    rates_rps = {"s": rate, "ms": 1000 * rate}
    both = f"{rate:,.4g} requests/s in seconds and {1000 * rate:,.4g} in milliseconds"
    believable = [
        u for u, rps in rates_rps.items() if _BELIEVABLE_RPS[0] <= rps <= _BELIEVABLE_RPS[1]
    ]
    if not has_hash_ids:
        return _assumed("s", f"the rate is {both}" if "ms" in believable else "")

    # Traces with hash ids come in both units, so neither is a safe default.
    whole = bool((times == times.round()).all())
    if layout := _KNOWN_LAYOUTS.get((hash_block or 512, whole)):
        name, trace = layout
        if name in believable or not believable:
            return _assumed(name, f"that is the unit of the {trace} traces, which have this layout")
    elif len(believable) == 1:
        return _assumed(believable[0], f"the rate is {both}")
    raise TraceError(f"its times name no unit, and give {both}; say which with --time-unit")


def _assumed(name: str, remark: str) -> TimeUnit:
    said = f"its times name no unit, so {name} is assumed (--time-unit sets it)"
    return TimeUnit(name, f"{said}; {remark}" if remark else said)
