"""Finds the header and the rows of a text table, whatever its separator."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from cluster.planning.traces.columns import is_header
from cluster.planning.traces.rows import Row, TraceError
from cluster.planning.traces.text import MAX_LINE_CHARACTERS, split_lines

SEPARATORS = ",;\t| "
HEADER_WITHIN_LINES = 200

# Follows the file's last line. It stays a row of its own unless a quote is still open.
_END = "\0"
# A spreadsheet's error, such as #N/A or #DIV/0!, starts a damaged row and not a comment.
_COMMENT = re.compile(r"#(?!N/A$|[A-Z/0]+[!?]$)")


def table_rows(pieces: Iterable[str]) -> Iterator[Row]:
    """The rows under the first line that names a time, an input length and an output length."""
    # A cell may hold a whole prompt, which the csv module's own limit of 128 KiB would refuse.
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    lines = split_lines(pieces)
    head = list(islice(lines, HEADER_WITHIN_LINES))
    separator, header_line, header = _find_header(head)
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise TraceError(f"it has two columns named {twice[0]!r}")

    names = tuple(header)
    for line, cells in _split(chain(head[header_line:], lines, [_END]), separator, header_line):
        if cells[-1].endswith(_END):
            if cells != [_END]:
                raise TraceError(f"line {line} opens a quote that is never closed")
        # Joined files repeat their header, and Markdown rules a line under it.
        elif cells == header or _COMMENT.match(cells[0]) or not "".join(cells).strip("-:"):
            continue
        elif any(cells[len(names) :]):
            advice = f"quote any value that contains {separator!r}"
            yield Row(line, names, (), f"line {line} has more cells than the header; {advice}")
        else:
            yield Row(line, names, cells + [""] * (len(names) - len(cells)))


def _find_header(head: Sequence[str]) -> tuple[str, int, list[str]]:
    """The separator, the number of lines up to the end of the header, and the header."""
    for separator in SEPARATORS:
        for line, cells in _split(head, separator):
            if is_header(cells):
                return separator, line + "".join(cells).count("\n"), cells
    first_line = "".join(head).strip().partition("\n")[0][:80]
    if not first_line:
        raise TraceError("it is empty")
    raise TraceError(
        "no header names a time, an input length and an output length, as in "
        "'time,input_tokens,output_tokens', or for sessions 'pause_ms' in place of the time; "
        f"it begins {first_line!r}"
    )


def _split(
    lines: Iterable[str], separator: str, lines_before: int = 0
) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line and its cells."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = lines_before + 1
    try:
        for cells in reader:
            if cells:
                yield line, [cell.strip() for cell in cells]
            line = lines_before + reader.line_num + 1
    except csv.Error as error:
        raise TraceError(f"line {line} is not a row of a table ({error})") from None
