"""Reads the lines of a batch's input and output, however an editor or a shell has saved them."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import webencodings  # type: ignore[import-untyped]

READ_BYTES = 2**20
ID_START = "batch_req_"


class BatchError(Exception):
    """The batch cannot go on. What is in the output stays valid."""


class Line(NamedTuple):
    number: int
    text: str

    @property
    def digest(self) -> str:
        """It changes with the text, but not with the encoding. Stored outputs depend on it."""
        return hashlib.blake2b(self.text.encode(errors="surrogatepass"), digest_size=8).hexdigest()

    @property
    def id(self) -> str:
        """Names an input's line in the output."""
        return f"{ID_START}{self.number}_{self.digest}"


@contextmanager
def trying_to(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BatchError(f"Cannot {action}: {error.strerror or error}.") from None


def require_plain_file(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise BatchError(f"{path} must be a plain file, since a batch reads it more than once.")


def read_lines(path: Path, longest: int) -> Iterator[Line]:
    """The lines that are not blank, from UTF-8, or from UTF-16 with a byte-order mark.

    Of a line with more than `longest` characters, only `longest + 1` are kept.
    """
    with trying_to(f"read {path}"):
        require_plain_file(path)
        try:
            with path.open("rb") as file:
                blocks = iter(partial(file.read, READ_BYTES), b"")
                # A byte that is not UTF-8 becomes a surrogate, and so spoils only its own line.
                pieces, _ = webencodings.iter_decode(blocks, "utf-8", errors="surrogateescape")
                for number, text in enumerate(_split(pieces, longest + 1), 1):
                    if len(text) > longest or (text := text.strip().removeprefix("\ufeff")):
                        yield Line(number, text)
        except UnicodeError:
            raise BatchError(f"{path} is damaged UTF-16. Save it as UTF-8.") from None


def _split(pieces: Iterator[str], kept: int) -> Iterator[str]:
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    parts: list[str] = []
    room = kept
    for piece in pieces:
        *endings, beginning = newlines.decode(piece).split("\n")
        for ending in endings:
            yield "".join([*parts, ending[:room]])
            parts, room = [], kept
        parts.append(beginning[:room])
        room -= len(parts[-1])
    yield "".join(parts)
