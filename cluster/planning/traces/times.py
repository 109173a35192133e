"""Reads a column of times: numbers, times of day or dates."""

import re
import warnings
from array import array
from datetime import UTC, datetime

import numpy as np
from dateutil import parser as dates  # type: ignore[import-untyped]
from numpy.typing import NDArray

from cluster.planning.traces.cells import cell_text, parse_number
from cluster.planning.traces.rows import TraceError, UnusableRowError, locate

NUMBERS, TIMES_OF_DAY, DATES = "numbers", "times of day", "dates"
_ONE = {NUMBERS: "a number", TIMES_OF_DAY: "a time of day", DATES: "a date"}

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_DAY_AND_MONTH = re.compile(r"(\d{1,2})([/.-])(\d{1,2})\2\d{2,4}\b")
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):(\d\d(?:[.,]\d+)?)")
_HALF_A_DAY_MS = 12 * 3_600_000


class TimeColumn:
    """Collects a column's times as numbers, row by row.

    Only the whole column can say how to read 1,500 or 1/2/24. So each row keeps a usual reading
    (decimal comma, month first) and another (thousands comma, day first), and `finish` picks one.
    """

    def __init__(self) -> None:
        self.kind = ""
        """`NUMBERS`, `TIMES_OF_DAY` or `DATES`, as the first time is."""
        self._usual, self._other = array("d"), array("d")
        self._usual_is_proven = self._other_is_proven = False
        self._first_doubt = ""
        self._first_day = ""
        self._spans_days = False

    def add(self, value: object, line: int) -> None:
        text = cell_text(value)
        if not _ISO_DATE.match(text) and (number := parse_number(text)) is not None:
            self._require(NUMBERS, text, line)
            kind, readings = NUMBERS, self._number(number, text, line)
        elif clock := _CLOCK.fullmatch(text):
            self._require(TIMES_OF_DAY, text, line)
            kind, readings = TIMES_OF_DAY, (self._time_of_day_ms(clock, line),) * 2
        else:
            self._require(DATES, text, line)
            kind, readings = DATES, self._date_ms(text, line)
        self.kind = kind
        self._usual.append(readings[0])
        self._other.append(readings[1])

    def finish(self) -> NDArray[np.float64]:
        """The times: plain numbers as they were written, and the other kinds in milliseconds."""
        if self.kind == NUMBERS:
            in_doubt = not (self._usual_is_proven or self._other_is_proven)
        else:
            # Only the times between requests matter, and within one day the order changes none.
            in_doubt = self._spans_days and self._usual_is_proven == self._other_is_proven
        if in_doubt and self._first_doubt:
            raise TraceError(self._first_doubt)
        use_other = self._other_is_proven and not self._usual_is_proven
        return np.frombuffer(self._other if use_other else self._usual)

    def _require(self, kind: str, text: str, line: int) -> None:
        if self.kind not in ("", kind):
            raise UnusableRowError(
                f"{locate(line, text)} is not {_ONE[self.kind]} like those above"
            )

    def _doubt(self, line: int, text: str, problem: str) -> None:
        self._first_doubt = self._first_doubt or f"{locate(line, text)} {problem}"

    def _number(self, number: float, text: str, line: int) -> tuple[float, float]:
        if "," in text:
            if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
                problem = "could have a decimal or a thousands comma; write times as 1234.5"
                self._doubt(line, text, problem)
                return number, float(text.replace(",", ""))
            self._usual_is_proven |= bool(re.fullmatch(r"[\d.]+,\d+", text))
        self._other_is_proven |= "." in text or text.count(",") > 1
        return number, number

    def _time_of_day_ms(self, clock: re.Match[str], line: int) -> float:
        hours, minutes, seconds = clock.groups()
        where = locate(line, clock[0])
        if hours is None:
            raise TraceError(f"{where} could be hours or minutes; write it as hh:mm:ss")
        time_ms = 1000 * (3600 * int(hours) + 60 * int(minutes) + (parse_number(seconds) or 0))
        if self._usual and time_ms < self._usual[-1] - _HALF_A_DAY_MS:
            raise TraceError(f"{where} seems to be on the next day; add dates to the times")
        return time_ms

    def _date_ms(self, text: str, line: int) -> tuple[float, float]:
        month_first_ms = _parse_date_ms(text, line, day_first=False)
        if not (day := _DAY_AND_MONTH.match(text)):
            return month_first_ms, month_first_ms
        day_first_ms = _parse_date_ms(text, line, day_first=True)
        self._doubt(line, text, "could be day/month or month/day; write dates as 2024-01-31")
        self._usual_is_proven |= int(day[3]) > 12
        self._other_is_proven |= int(day[1]) > 12
        self._first_day = self._first_day or day[0]
        self._spans_days |= day[0] != self._first_day
        return month_first_ms, day_first_ms


def _parse_date_ms(text: str, line: int, day_first: bool) -> float:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        try:
            # dateutil only warns of a time zone that it does not know.
            with warnings.catch_warnings(action="error"):
                moment = dates.parse(text, dayfirst=day_first)
        except (ValueError, OverflowError, Warning):
            raise UnusableRowError(
                f"{locate(line, text)} is not a time; write it as 2024-01-31 12:00:00.5"
            ) from None
    return 1000 * moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
