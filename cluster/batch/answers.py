"""A batch's output, which is also the only record of how far the batch has come."""

import fcntl
import sqlite3
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import msgspec

from cluster.batch.lines import BatchError, Line

LINE_START = b'{"id":"batch_req_'


class _Written(msgspec.Struct):
    id: str
    error: dict[str, Any] | None = None


class Answers(AbstractContextManager["Answers"]):
    """Holds the output file, locked, and an index of the input's lines.

    An answer is one appended line, so a kill can at worst leave a part of the last. The next run
    removes that part and asks again. The index is a temporary database, to keep memory flat.
    """

    def __init__(self, path: Path, lines: Iterable[Line]) -> None:
        self.answered = self.errors = 0
        self._path = path
        self._index = sqlite3.connect("")
        self._index.execute("CREATE TABLE unanswered (id TEXT PRIMARY KEY)")
        self._index.execute("CREATE TABLE custom_ids (id TEXT PRIMARY KEY)")
        ids = ((line.id,) for line in lines)
        self.total = self._index.executemany("INSERT INTO unanswered VALUES (?)", ids).rowcount
        if self.total <= 0:
            raise BatchError("The input has no requests.")
        try:
            self._file = path.open("a+b")
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._read_earlier_answers()
        except BlockingIOError:
            raise BatchError(f"Another `paceline batch` is writing to {path}.") from None
        except OSError as error:
            raise BatchError(f"Cannot use {path}: {error.strerror or error}.") from None

    def __exit__(self, *_: object) -> None:
        self._file.close()
        self._index.close()

    def lacks(self, line: Line) -> bool:
        found = self._index.execute("SELECT 1 FROM unanswered WHERE id = ?", (line.id,))
        return found.fetchone() is not None

    def is_first_use(self, custom_id: str) -> bool:
        added = self._index.execute("INSERT OR IGNORE INTO custom_ids VALUES (?)", (custom_id,))
        return added.rowcount == 1

    def write(
        self,
        line_id: str,
        custom_id: str | None,
        response: dict[str, Any] | None,
        error: dict[str, Any] | None,
    ) -> None:
        answer = {"id": line_id, "custom_id": custom_id, "response": response, "error": error}
        try:
            self._file.write(msgspec.json.encode(answer) + b"\n")
            self._file.flush()
        except OSError as failure:
            raise BatchError(f"Cannot write to {self._path}: {failure.strerror}.") from None
        self.answered += 1
        self.errors += error is not None

    def _read_earlier_answers(self) -> None:
        self._file.seek(0)
        whole_bytes = 0
        for number, text in enumerate(self._file, 1):
            if not text.endswith(b"\n") and LINE_START.startswith(text[: len(LINE_START)]):
                self._file.truncate(whole_bytes)
                break
            if text.strip() and not self._take(text):
                raise BatchError(
                    f"Line {number} of {self._path} answers no line of this input. "
                    "If the input was changed, or the file holds something else, "
                    "choose another --output."
                )
            whole_bytes += len(text)

    def _take(self, text: bytes) -> bool:
        try:
            written = msgspec.json.decode(text, type=_Written)
        except (msgspec.DecodeError, UnicodeError):
            return False
        self.answered += 1
        self.errors += written.error is not None
        removed = self._index.execute("DELETE FROM unanswered WHERE id = ?", (written.id,))
        return removed.rowcount == 1
