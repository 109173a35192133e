"""Knows which lines a batch's input has, and which of them the output answers."""

import hashlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from cluster.batch.lines import ID_START, BatchError, Line, read_lines
from cluster.batch.requests import MAX_BYTES, BadLineError, BatchRequest, parse


class Ledger:
    """Holds a row for each line of the input as it was at the start, in a temporary database, so
    that memory stays flat.

    An answer belongs to a line by the line's `key`. That of a valid line is its digest, so it may
    move in the file. That of an invalid line is its whole id, since the error gives its number.
    """

    def __init__(self, source: Path) -> None:
        self.source = source
        self.total = self.answered = 0
        self._rows = sqlite3.connect("")
        self._rows.execute(
            "CREATE TABLE lines"
            " (number INTEGER PRIMARY KEY, key TEXT UNIQUE, custom_id TEXT UNIQUE, answered INT)"
        )
        self._fingerprint = self._index()

    def close(self) -> None:
        self._rows.close()

    def _index(self) -> bytes:
        fingerprint = hashlib.blake2b()
        for line in read_lines(self.source, MAX_BYTES):
            if not self.total and "\0" in line.text:
                raise BatchError(
                    f"{self.source} is not text in a known encoding. Save it as UTF-8."
                )
            self.total += 1
            fingerprint.update(line.id.encode())
            try:
                row = line.number, line.digest, self._parse(line).custom_id
                self._rows.execute("INSERT INTO lines VALUES (?, ?, ?, 0)", row)
            except BadLineError:
                self._rows.execute(
                    "INSERT INTO lines VALUES (?, ?, NULL, 0)", (line.number, line.id)
                )
        if not self.total:
            raise BatchError(f"{self.source} has no requests.")
        return fingerprint.digest()

    def _parse(self, line: Line) -> BatchRequest:
        request = parse(line.text)
        query = "SELECT number FROM lines WHERE custom_id = ? AND number < ?"
        if first := self._rows.execute(query, (request.custom_id, line.number)).fetchone():
            raise BadLineError(f"Line {first[0]} has the same `custom_id`.", request.custom_id)
        return request

    def require_same_input(self) -> None:
        fingerprint = hashlib.blake2b()
        for line in read_lines(self.source, MAX_BYTES):
            fingerprint.update(line.id.encode())
        if fingerprint.digest() != self._fingerprint:
            raise BatchError(
                f"{self.source} changed while the batch ran, so the output may not answer all of "
                "it. Run the same command again."
            )

    def unanswered(self) -> Iterator[tuple[Line, BatchRequest | BadLineError]]:
        """Reads the input again, and leaves out any line that has changed since the start."""
        query = "SELECT key FROM lines WHERE number = ? AND NOT answered"
        for line in read_lines(self.source, MAX_BYTES):
            row = self._rows.execute(query, (line.number,)).fetchone()
            if row and row[0] in (line.digest, line.id):
                try:
                    yield line, self._parse(line)
                except BadLineError as fault:
                    yield line, fault

    def forget_answers(self) -> None:
        self._rows.execute("UPDATE lines SET answered = 0 WHERE answered")
        self.answered = 0

    def mark_answered(self, line_id: str, *, is_valid: bool) -> bool:
        """False if the input has no such line, or if that line has an answer already."""
        key = line_id.removeprefix(ID_START).partition("_")[2] if is_valid else line_id
        query = "UPDATE lines SET answered = 1 WHERE key = ? AND NOT answered"
        found = self._rows.execute(query, (key,)).rowcount
        self.answered += found
        return bool(found)
