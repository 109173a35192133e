"""What the readers of each file format yield, and the errors that they raise."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class TraceError(ValueError):
    """A trace that cannot be read with certainty. It stops the command."""


class UnusableRowError(ValueError):
    """A fault in one row, with its line. The other rows can still be read."""


class Row(NamedTuple):
    line: int
    names: tuple[str, ...]
    """Column names as the file spells them. A nested JSON key is a path with dots."""
    values: Sequence[Any]
    fault: str = ""
    """Why the line could not be split into values."""


def object_row(line: int, fields: Mapping[str, Any]) -> Row:
    """A JSON object as a row, with a column for each nested key."""
    if dict not in map(type, fields.values()):
        return Row(line, tuple(fields), list(fields.values()))
    flat: dict[str, Any] = {}
    objects = [("", fields)]
    for prefix, nested in objects:
        for key, value in nested.items():
            if isinstance(value, dict):
                objects.append((f"{prefix}{key}.", value))
            else:
                flat[prefix + key] = value
    return Row(line, tuple(flat), list(flat.values()))


def locate(line: int, text: str) -> str:
    """The start of a message about a value: its line, and the value made safe to print."""
    return f"line {line}: {text[:40]!r}"
