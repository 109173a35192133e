"""Reads a column of times or token counts, in the spellings that people and spreadsheets use."""

import math
import re
import warnings
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from dateutil import parser as dates  # type: ignore[import-untyped]

from cluster.planning.traces.tables import TableError

MS_PER_UNIT = {"s": 1e3, "ms": 1.0, "us": 1e-3, "ns": 1e-6}

_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\u2019\s_])\d{3}(\1\d{3})*")
_DAY_AND_MONTH = re.compile(r"(\d{1,2})([/.-])(\d{1,2})\2\d{2,4}\b")
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):(\d\d(?:[.,]\d+)?)")
# Spreadsheets count days from 1900. These are the years 2009 to 2064.
_SPREADSHEET_DAYS = 40_000, 60_000


class Cell(NamedTuple):
    line: int
    text: str

    def error(self, problem: str) -> TableError:
        return TableError(f"line {self.line}: {self.text[:40]!r} {problem}")


def token_count(cell: Cell) -> int:
    # A count is whole, so the dot in 1.234 can only group thousands. 1.000 could be either.
    if re.fullmatch(r"[1-9]\d{0,2}\.000", cell.text):
        raise cell.error("could mean thousands or have three decimals; write it without the dot")
    grouped = _GROUPED.fullmatch(cell.text)
    count = _number(re.sub(r"\D", "", cell.text) if grouped else cell.text)
    if count is None or count < 0 or count != int(count):
        raise cell.error("is not a number of tokens")
    return int(count)


def times_ms(cells: Sequence[Cell], unit: str | None, usual_unit: str) -> tuple[list[float], str]:
    """A column of times, and how it was read. `unit` is one that the user or the header gave."""
    if _number(cells[0].text) is not None:
        return _numeric_times_ms(cells, unit, usual_unit)
    if _CLOCK.fullmatch(cells[0].text):
        return _clock_times_ms(cells), "times of day"
    day_first = _day_comes_first(cells)
    return [_date_ms(cell, day_first) for cell in cells], "dates"


def _number(text: str) -> float | None:
    text = re.sub(r"(?<=\d)['\u2019\s](?=\d{3}\b)", "", text)
    if len(marks := re.findall("[,.]", text)) > 1:
        # The last mark is the decimal one, unless they are all alike.
        if not re.fullmatch(r"\d{1,3}([,.]\d{3})+([,.]\d+)?", text):
            return None
        text = text.replace(marks[0], "")
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _numeric_times_ms(
    cells: Sequence[Cell], unit: str | None, usual_unit: str
) -> tuple[list[float], str]:
    numbers = []
    for cell, text in zip(cells, _without_grouping_commas(cells), strict=True):
        if (number := _number(text)) is None:
            raise cell.error("is not a number, unlike the times above it")
        numbers.append(number)
    earliest, latest = min(numbers), max(numbers)
    if unit is None:
        if _SPREADSHEET_DAYS[0] < earliest <= latest < min(earliest + 31, _SPREADSHEET_DAYS[1]):
            raise cells[0].error(
                "could be a spreadsheet's day number; save the column as dates, "
                "or give its unit with --time-unit"
            )
        # Only one unit puts a Unix time in this century.
        unix = (name for name, ms in MS_PER_UNIT.items() if 9e11 < earliest * ms < 4e12)
        unit = next(unix, usual_unit)
    return [number * MS_PER_UNIT[unit] for number in numbers], unit


def _without_grouping_commas(cells: Sequence[Cell]) -> list[str]:
    """1,234 is a thousand or so, or a little over one. The rest of the column must say which."""
    texts = [cell.text for cell in cells]
    doubtful = [cell for cell in cells if re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell.text)]
    sure = set(texts) - {cell.text for cell in doubtful}
    if not doubtful or any(re.fullmatch(r"[\d.]+,\d+", text) for text in sure):
        return texts
    if any("." in text or text.count(",") > 1 for text in sure):
        return [text.replace(",", "") for text in texts]
    raise doubtful[0].error("could have a decimal or a thousands comma; write times as 1234.5")


def _clock_times_ms(cells: Sequence[Cell]) -> list[float]:
    times: list[float] = []
    for cell in cells:
        if not (match := _CLOCK.fullmatch(cell.text)):
            raise cell.error("is not a time of day, unlike those above it")
        hours, minutes, seconds = match.groups()
        if hours is None:
            raise cell.error("could be hours or minutes; write it as hh:mm:ss")
        times.append(1000 * (3600 * int(hours) + 60 * int(minutes) + (_number(seconds) or 0)))
        if len(times) > 1 and times[-1] < times[-2] - 12 * 3_600_000:
            raise cell.error("seems to be on the next day; add dates to the times")
    return times


def _day_comes_first(cells: Sequence[Cell]) -> bool:
    found = [(cell, m) for cell in cells if (m := _DAY_AND_MONTH.match(cell.text))]
    day_first = any(int(match[1]) > 12 for _, match in found)
    month_first = any(int(match[3]) > 12 for _, match in found)
    # Only the times between requests matter, and within one day the order changes none of them.
    if day_first == month_first and len({match[0] for _, match in found}) > 1:
        raise found[0][0].error("could be day/month or month/day; write dates as 2024-01-31")
    return day_first


def _date_ms(cell: Cell, day_first: bool) -> float:
    try:
        moment = datetime.fromisoformat(cell.text)
    except ValueError:
        try:
            with warnings.catch_warnings(action="error"):
                year_first = re.match(r"\d{4}", cell.text)
                moment = dates.parse(cell.text, dayfirst=day_first and not year_first)
        except (ValueError, OverflowError, Warning):
            raise cell.error("is not a time; write it as 2024-01-31 12:00:00.5") from None
    return 1000 * moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
