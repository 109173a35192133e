"""Reads a file as a stream of text, so that memory does not grow with the file."""

import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import webencodings  # type: ignore[import-untyped]

from cluster.planning.traces.rows import TraceError

READ_BYTES = 2**18
MAX_LINE_CHARACTERS = 2**24

_GZIP = b"\x1f\x8b"
_ZIP_PARQUET_OR_XLS = b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0"


def read_pieces(path: Path) -> Iterator[str]:
    """The file's text in pieces, with a line feed before each line, even the first.

    A piece ends where a line ends, unless that line is longer than `READ_BYTES`.
    """
    # UTF-8, or UTF-16 after a byte-order mark. A byte that is neither becomes U+FFFD.
    texts, _ = webencodings.iter_decode(_read_bytes(path), "utf-8")
    rest = "\n"
    for text in texts:
        if "\0" in text:
            raise TraceError(
                "it has NUL bytes, so it is not text in a known encoding; save it as UTF-8"
            )
        text = rest + text
        last_break = max(text.rfind("\n"), text.rfind("\r"), 0)
        end = len(text[:last_break].rstrip("\r"))
        if not end and len(text) > READ_BYTES:
            end = len(text) - text.endswith("\r")
        rest = text[end:]
        yield _cleaned(text[:end])
    yield _cleaned(rest.rstrip("\x1a"))


def split_lines(pieces: Iterable[str]) -> Iterator[str]:
    """The lines of `read_pieces`, each ending in a line feed."""

    def split() -> Iterator[str]:
        last = ""
        for piece in pieces:
            *lines, last = (last + piece).split("\n")
            if len(last) > MAX_LINE_CHARACTERS:
                raise TraceError(f"it has a line of over {MAX_LINE_CHARACTERS:,} characters")
            yield from [line + "\n" for line in lines]
        yield last + "\n"

    lines = split()
    next(lines)  # Nothing stands before the first line feed.
    return lines


def _cleaned(text: str) -> str:
    # Markdown's code fences are blanked rather than removed, so that line numbers stay right.
    return re.sub(r"(?m)\n```+ ?\w* *$", "\n", re.sub(r"\r+\n?", "\n", text))


def _read_bytes(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            stream: io.BufferedReader | gzip.GzipFile = file
            if file.peek(2).startswith(_GZIP):
                stream = gzip.GzipFile(fileobj=file)
            if stream.peek(4).startswith(_ZIP_PARQUET_OR_XLS):
                raise TraceError("it is a workbook, an archive or a Parquet file; save it as CSV")
            yield from iter(partial(stream.read, READ_BYTES), b"")
    except (OSError, EOFError, zlib.error) as error:
        raise TraceError(f"it cannot be read ({getattr(error, 'strerror', '') or error})") from None
