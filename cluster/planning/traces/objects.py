"""Reads JSON objects one at a time: one on each line, spread over lines, or in an array."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from cluster.planning.traces.exports import export_rows
from cluster.planning.traces.rows import Row, TraceError, UnusableRowError, object_row

# A load generator's report is one object, which has to be in memory as a whole.
MAX_OBJECT_CHARACTERS = 2**29

_COMMENT_LINE = re.compile(r"\n[ \t]*(#|//).*")
_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]]*")
_REST_OF_LINE = re.compile(r".*")
# A number, an escape or a word such as -Infinity that is cut short fails this close to the cut.
_LONGEST_TOKEN = 16


def is_json(head: str) -> bool:
    """Whether a file starts with JSON. The first line may be the end of an object, cut by tail."""
    return bool(re.match(r'\s*(\{|\[\s*[{\]]|.*\}\n\{")', _COMMENT_LINE.sub("\n", head)))


def json_rows(pieces: Iterable[str], notes: list[str]) -> Iterator[Row]:
    """A row for each object, or for each request in a load generator's report."""
    scanner = _Scanner(_COMMENT_LINE.sub("\n", piece) for piece in pieces)
    scanner.skip(re.compile(r"\s*"))
    in_array = scanner.next_character == "["
    while scanner.skip(_BETWEEN_OBJECTS):
        line = scanner.line
        try:
            fields = scanner.read_object()
        except UnusableRowError as fault:
            # In an array, the next line need not be the start of the next object.
            if in_array:
                raise TraceError(str(fault)) from None
            yield Row(line, (), (), str(fault))
            scanner.skip(_REST_OF_LINE)
            continue
        requests = export_rows(fields, notes)
        for request in (fields,) if requests is None else requests:
            yield object_row(line, request)


class _Scanner:
    """A position in a stream of text. It keeps only the text from about there on."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self.line = 0
        self._pieces = pieces
        self._text = ""
        self._position = 0
        self._decoder = json.JSONDecoder()

    @property
    def next_character(self) -> str:
        return self._text[self._position : self._position + 1]

    def skip(self, run: re.Pattern[str]) -> bool:
        """Moves past a run of characters, and says whether any text is left."""
        while match := run.match(self._text, self._position):
            self._move_to(match.end())
            if self._position < len(self._text) or not self._read_more():
                break
        return self._position < len(self._text)

    def read_object(self) -> dict[str, Any]:
        if self.next_character != "{":
            raise UnusableRowError(f"line {self.line} is not a JSON object")
        while True:
            try:
                fields, end = self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                near_end = error.pos > len(self._text) - _LONGEST_TOKEN
                may_be_cut = near_end or error.msg.startswith("Unterminated string")
                if not (may_be_cut and self._read_more()):
                    raise UnusableRowError(f"line {self.line} is not JSON ({error.msg})") from None
            except (RecursionError, ValueError):
                raise UnusableRowError(
                    f"line {self.line} is nested too deeply, or has too long a number"
                ) from None
            else:
                self._move_to(end)
                return fields

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """At least doubles the unread text, so that a large object is parsed only a few times."""
        unread = self._text[self._position :]
        if len(unread) > MAX_OBJECT_CHARACTERS:
            raise TraceError(
                f"the object on line {self.line} has over {MAX_OBJECT_CHARACTERS:,} characters; "
                "write one request on each line"
            )
        pieces, added = [unread], 0
        for piece in self._pieces:
            pieces.append(piece)
            added += len(piece)
            if added > len(unread):
                break
        self._text, self._position = "".join(pieces), 0
        return added > 0
