"""Collects a trace's rows into compact columns, and counts those that it leaves out."""

import re
import sys
from array import array
from typing import Any, NamedTuple

from cluster.planning.traces.cells import token_count
from cluster.planning.traces.columns import REQUIRED, Columns, find_columns
from cluster.planning.traces.prefixes import HashIds
from cluster.planning.traces.rows import Row, TraceError, UnusableRowError
from cluster.planning.traces.times import TimeColumn

# Above every model's context. It keeps a damaged count out of a simulation that knows no context.
MAX_REQUEST_TOKENS = 2**24
# JSON objects may each have different keys. These bound what is remembered about them.
MAX_LAYOUTS = MAX_IGNORED_NAMES = 1000

_NO_VALUE = {"none", "null", "nan", "na", "n/a", "-"}
# A row without token counts is a failed request, not a damaged row, if it has a value like these.
_FAILURE_SIGNS = [
    (re.compile(r"(.*\.)?error(\..*|_.*)?", re.I), re.compile(r"(?!(None|False|0)$).+", re.S)),
    (re.compile(r"(.*\.)?status(_code)?", re.I), re.compile(r"[45]\d\d|failed|cancell?ed|error")),
    (re.compile("outcome", re.I), re.compile(".+")),
]


class Served(NamedTuple):
    """Which of a trace's requests the fleet would get. The others are counted and left out."""

    context_tokens: int | None = None
    other_models: frozenset[str] = frozenset()
    """Rows whose `model` is one of these went to other replicas."""

    @property
    def most_tokens(self) -> int:
        return self.context_tokens or MAX_REQUEST_TOKENS

    @property
    def bound(self) -> str:
        whose = "the model's context of " if self.context_tokens else ""
        return f"{whose}{self.most_tokens:,} tokens"


ANY_REQUEST = Served()


class Collector:
    """Holds one entry in each of its columns for every usable request, in the file's order."""

    def __init__(self, source: str, served: Served) -> None:
        self.served = served
        self.lines, self.prompts, self.outputs, self.cached = (array("q") for _ in range(4))
        self.times = TimeColumn()
        self.hash_ids = HashIds(source)
        self.tenants: list[str] = []
        self.classes: list[str] = []
        self.named_units: set[str | None] = set()
        """The units that the time columns' names give. None stands for a name without one."""
        self.ignored: dict[str, None] = {}
        self.rows = self.failed = self.oversized = self.for_others = self.unusable = 0
        self.first_fault = ""
        self.has_hash_column = False
        self._layouts: dict[tuple[str, ...], Columns] = {}

    def add(self, row: Row) -> None:
        self.rows += 1
        try:
            self._add(row)
        except UnusableRowError as fault:
            self.count_unusable(str(fault))

    def count_unusable(self, fault: str, rows: int = 1) -> None:
        self.unusable += rows
        self.first_fault = self.first_fault or fault

    def require_few_unusable(self) -> None:
        """A few rows are 5% of a trace. In a short trace they are up to three, and one in five."""
        if self.unusable > max(self.rows / 20, min(3, self.rows / 5)):
            raise TraceError(
                f"{self.unusable:,} of {self.rows:,} rows read are unusable, "
                f"too many to leave out. The first: {self.first_fault}"
            )

    def _add(self, row: Row) -> None:
        if row.fault:
            raise UnusableRowError(row.fault)
        columns = self._layouts.get(row.names) or self._learn_layout(row)
        if columns.model is not None and str(row.values[columns.model]) in self.served.other_models:
            self.for_others += 1
            return
        cells: dict[str, Any] = {
            role: value
            for role, n in columns.index.items()
            if (value := row.values[n]) is not None and value != ""
        }
        try:
            for role in REQUIRED:
                if role not in cells:
                    raise UnusableRowError(f"line {row.line} has no {role}")
            prompt = token_count(cells["input length"], row.line)
            output = token_count(cells["output length"], row.line)
        except UnusableRowError:
            if not _reports_failure(row):
                raise
            prompt = output = 0
        cached = _optional_count(cells.get("cached tokens"), row.line)
        if columns.input_excludes_cache:
            prompt += cached + _optional_count(cells.get("cache writes"), row.line)

        if not prompt or not output:
            self.failed += 1
        elif prompt + output > self.served.most_tokens:
            self.oversized += 1
        elif cached > prompt:
            raise UnusableRowError(
                f"line {row.line} has {cached:,} cached tokens in a prompt of {prompt:,}; "
                "the input length must include them"
            )
        else:
            # The last check that can fail comes first, so that the columns stay the same length.
            self.times.add(cells["time"], row.line)
            self.named_units.add(columns.time_unit)
            self.lines.append(row.line)
            self.prompts.append(prompt)
            self.outputs.append(output)
            # The last token is always computed, to have something to sample from.
            self.cached.append(min(cached, prompt - 1))
            self.hash_ids.add(cells.get("hash ids"))
            self.tenants.append(sys.intern(str(cells.get("tenant", ""))))
            self.classes.append(sys.intern(str(cells.get("class", ""))))

    def _learn_layout(self, row: Row) -> Columns:
        if len(self._layouts) == MAX_LAYOUTS:
            self._layouts.clear()
        columns = self._layouts[row.names] = find_columns(row)
        self.has_hash_column |= "hash ids" in columns.index
        if len(self.ignored) < MAX_IGNORED_NAMES and columns.index.keys() >= set(REQUIRED):
            self.ignored.update(dict.fromkeys(columns.ignored))
        if columns.model is not None and self.served.other_models:
            self.ignored.pop(row.names[columns.model], None)
        return columns


def _optional_count(value: object, line: int) -> int:
    return 0 if str(value).lower() in _NO_VALUE else token_count(value, line)


def _reports_failure(row: Row) -> bool:
    return any(
        names.fullmatch(name) and value is not None and values.fullmatch(str(value))
        for name, value in zip(row.names, row.values, strict=False)
        for names, values in _FAILURE_SIGNS
    )
