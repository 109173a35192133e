"""Finds the rows of a table in a file, however it was saved: JSON, or text with any separator."""

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

SEPARATORS = ",;\t| "
HEADER_WITHIN_ROWS = 50


class TableError(ValueError):
    """A file that cannot be read with certainty, and why."""


class Row(NamedTuple):
    line: int
    cells: dict[str, Any]
    """By column name, as the file spells it."""


def read_rows(path: Path, is_header: Callable[[Sequence[str]], bool]) -> list[Row]:
    """The rows under the first line that `is_header` accepts, or a JSON file's objects."""
    # Blanked rather than removed, so that errors still name the right line.
    text = re.sub(r"(?m)^```.*", "", _read_text(path))
    uncommented = re.sub(r"(?m)^[ \t]*(#|//).*", "", text)
    if re.match(r"\s*(\{|\[\s*[{\]])", uncommented):
        return list(_json_rows(uncommented))
    try:
        return list(_text_rows(text, is_header))
    except csv.Error as error:
        raise TableError(f"it is not a readable table ({error})") from None


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise TableError(f"it cannot be read ({getattr(error, 'strerror', '') or error})") from None
    if data.startswith((b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0")):
        raise TableError("it is a workbook, an archive or a Parquet file; save it as CSV")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise TableError("it is not text in a known encoding; save it as UTF-8")
    if not text.strip():
        raise TableError("it is empty")
    return re.sub(r"\r+\n?", "\n", text).rstrip("\x1a")


def _json_rows(text: str) -> Iterator[Row]:
    """One object per line, objects spread over lines, or an array of them."""
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,\[\]]*")
    position, line = 0, 1
    while (found := gap.match(text, position)) and found.end() < len(text):
        line += text.count("\n", position, found.end())
        try:
            value, position = decoder.raw_decode(text, found.end())
        except json.JSONDecodeError as error:
            raise TableError(f"line {error.lineno} is not JSON ({error.msg})") from None
        except RecursionError:
            raise TableError(f"line {line} is nested too deeply") from None
        if not isinstance(value, dict):
            raise TableError(f"line {line} is not a JSON object")
        yield Row(line, value)
        line += text.count("\n", found.end(), position)


def _text_rows(text: str, is_header: Callable[[Sequence[str]], bool]) -> Iterator[Row]:
    for separator in SEPARATORS:
        rows = _split(text, separator)
        header = next((c for _, c in islice(rows, HEADER_WITHIN_ROWS) if is_header(c)), None)
        if header is None:
            continue
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise TableError(f"it has two columns named {twice[0]!r}")
        for line, cells in rows:
            # Joined files repeat their header, and Markdown rules a line under it.
            if cells == header or cells[0].startswith("#") or not "".join(cells).strip("-:"):
                continue
            if any(cells[len(header) :]):
                raise TableError(
                    f"line {line} has more cells than the header; "
                    f"quote any value that contains {separator!r}"
                )
            yield Row(line, dict(zip(header, cells, strict=False)))
        return
    first_line = text.strip().partition("\n")[0][:80]
    raise TableError(
        "no header names a time, an input length and an output length, as in "
        f"'time,input_tokens,output_tokens'; it begins {first_line!r}"
    )


def _split(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        if cells:
            yield reader.line_num, [cell.strip() for cell in cells]
