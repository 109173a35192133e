"""Reads a batch's input: one request on each line, in OpenAI's batch format."""

import hashlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import webencodings  # type: ignore[import-untyped]

from actors.gateway.catalog import BATCH_ROUTES

READ_BYTES = 2**20
# As large as the gateway's default limit on a body.
MAX_LINE_CHARACTERS = 64 * 2**20


class BatchError(Exception):
    """The batch cannot go on. What is in the output stays valid."""


class BadLineError(Exception):
    """One line cannot be sent. It gets this error in the output, and the batch goes on."""

    def __init__(self, message: str, custom_id: str | None = None) -> None:
        super().__init__(message)
        self.custom_id = custom_id


class Line(NamedTuple):
    number: int
    text: str
    """Cut short if it is over `MAX_LINE_CHARACTERS`."""

    @property
    def id(self) -> str:
        """Names the line in the output. It changes with the text, but not with the encoding."""
        digest = hashlib.blake2b(self.text.encode(errors="surrogatepass"), digest_size=8)
        return f"batch_req_{self.number}_{digest.hexdigest()}"


class BatchRequest(NamedTuple):
    custom_id: str
    route: str
    body: bytes


def read_lines(path: Path) -> Iterator[Line]:
    """The lines that are not blank, from UTF-8, or from UTF-16 with a byte-order mark."""
    if path.exists() and not path.is_file():
        raise BatchError(f"{path} is not a plain file, and a batch is read more than once.")
    try:
        with path.open("rb") as file:
            blocks = iter(partial(file.read, READ_BYTES), b"")
            # A byte that is not UTF-8 becomes a surrogate, for which `parse` refuses its line.
            pieces, _ = webencodings.iter_decode(blocks, "utf-8", errors="surrogateescape")
            for number, text in enumerate(_split(pieces), 1):
                if text := text.strip().removeprefix("\ufeff"):
                    yield Line(number, text)
    except OSError as error:
        raise BatchError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise BatchError(f"{path} is damaged UTF-16. Save it as UTF-8.") from None


def _split(pieces: Iterator[str]) -> Iterator[str]:
    unfinished = ""
    for piece in pieces:
        if "\0" in piece:
            raise BatchError("The input is not text in a known encoding. Save it as UTF-8.")
        *lines, unfinished = (unfinished + piece).split("\n")
        unfinished = unfinished[: MAX_LINE_CHARACTERS + 1]
        yield from lines
    yield unfinished


def parse(line: Line) -> BatchRequest:
    if len(line.text) > MAX_LINE_CHARACTERS:
        raise BadLineError(f"It has over {MAX_LINE_CHARACTERS:,} characters.")
    try:
        fields: Any = msgspec.json.decode(line.text.encode())
    except UnicodeError:
        raise BadLineError("It has bytes that are not UTF-8.") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadLineError(f"It is not one JSON object: {error}") from None
    if not isinstance(fields, dict) or not isinstance(custom_id := fields.get("custom_id"), str):
        raise BadLineError("It needs a `custom_id` that is a string.")
    if fields.get("method", "POST") not in ("POST", "post"):
        raise BadLineError("Its `method` must be POST.", custom_id)
    if fields.get("url") not in BATCH_ROUTES:
        raise BadLineError(f"Its `url` must be one of {', '.join(BATCH_ROUTES)}.", custom_id)
    if not isinstance(body := fields.get("body"), dict):
        raise BadLineError("It needs a `body` that is an object.", custom_id)
    # The output holds whole answers, and has no place for a stream's events.
    whole = {
        name: value for name, value in body.items() if name not in ("stream", "stream_options")
    }
    return BatchRequest(custom_id, fields["url"], msgspec.json.encode(whole))
