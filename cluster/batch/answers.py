"""A batch's output, which is also the only record of how far the batch has come."""

import fcntl
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import msgspec

from cluster.batch.ledger import Ledger
from cluster.batch.lines import (
    ID_START,
    BatchError,
    Line,
    read_lines,
    require_plain_file,
    trying_to,
)

LINE_START = '{"id":"' + ID_START
INVALID_LINE = "invalid_line"


class Response(msgspec.Struct):
    status_code: int
    request_id: Any
    body: msgspec.Raw


class Error(msgspec.Struct):
    code: str
    message: Any


class Answer(msgspec.Struct):
    """A line of the output. As in OpenAI's, `error` is for a request that got no response."""

    id: Annotated[str, msgspec.Meta(pattern=f"^{ID_START}[0-9]+_[0-9a-f]+$")]
    custom_id: str | None
    response: Response | None = None
    error: Error | None = None

    @property
    def failed(self) -> bool:
        return self.response is None or self.response.status_code != 200

    @property
    def cause(self) -> str:
        """Why it failed, in short."""
        if self.response is None:
            return str(self.error and self.error.message)
        body = bytes(self.response.body)[:300].decode(errors="replace")
        return f"{self.custom_id!r} got {self.response.status_code}: {body}"


class Answers:
    """Holds the output file, locked, and keeps the ledger true to what is in it.

    Each answer is appended as one line. Only two kinds of line are ever removed: a damaged answer,
    and the failure of an input line that has since been mended.
    """

    def __init__(self, path: Path, ledger: Ledger, say: Callable[[str], None]) -> None:
        self.failures = self._dropped = 0
        self.first_failure: Answer | None = None
        self._path, self._ledger, self._say = path, ledger, say
        self._file: BinaryIO | None = None
        self._size = 0
        """How long the file is unless another program has changed it."""

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def read(self) -> None:
        """Takes the file that is at the path now, and leaves it as clean UTF-8 lines on disk."""
        with trying_to(f"use {self._path}"):
            require_plain_file(self._path)
            if self._path.exists() and self._path.samefile(self._ledger.source):
                raise BatchError(f"{self._path} is the input. Choose another --output.")
            if not self._holds_path():
                self._hold(self._path)
            assert self._file is not None
            descriptor = self._file.fileno()
            os.fsync(descriptor)
            self._size = sum(map(len, self._kept_lines()))
            is_ended = not self._size or os.pread(descriptor, 2, self._size - 2) == b"}\n"
            if not is_ended or os.fstat(descriptor).st_size != self._size:
                self._rewrite()

    def write(self, answer: Answer) -> None:
        with trying_to(f"write to {self._path}"):
            if not self._holds_path() or self._path.stat().st_size != self._size:
                self._say(f"Another program changed {self._path}. What it lacks is asked again.")
                self.read()
            if not self._count(answer):
                return
            assert self._file is not None
            unwritten = text = msgspec.json.encode(answer) + b"\n"
            try:
                while unwritten:
                    unwritten = unwritten[self._file.write(unwritten) :]
            except OSError:
                self._file.truncate(self._size)
                raise
            self._size += len(text)

    def _holds_path(self) -> bool:
        if self._file is None or not self._path.exists():
            return False
        return os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())

    def _hold(self, path: Path) -> None:
        self.close()
        self._file = path.open("a+b", buffering=0)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BatchError(f"Another `paceline batch` is writing to {self._path}.") from None

    def _count(self, answer: Answer) -> bool:
        is_valid = answer.error is None or answer.error.code != INVALID_LINE
        is_new = self._ledger.mark_answered(answer.id, is_valid=is_valid)
        if is_new and answer.failed:
            self.failures += 1
            self.first_failure = self.first_failure or answer
        return is_new

    def _kept_lines(self) -> Iterator[bytes]:
        """Counts the file's answers afresh, and gives the lines that count."""
        self._ledger.forget_answers()
        self.failures, self._dropped, self.first_failure = 0, 0, None
        for line in read_lines(self._path, sys.maxsize):
            answer = self._decode(line)
            if answer is not None and self._count(answer):
                yield line.text.encode() + b"\n"
            elif answer is not None and not answer.failed:
                raise BatchError(
                    f"Line {line.number} of {self._path} answers {answer.custom_id!r}, which the "
                    "input has changed or lacks, or which an earlier line answers. Delete that "
                    "line, or choose another --output."
                )
            else:
                self._dropped += 1

    def _decode(self, line: Line) -> Answer | None:
        """None for a damaged answer: a kill may leave a part of one, and a power cut zeros."""
        try:
            answer = msgspec.json.decode(line.text.encode(), type=Answer)
            if answer.response or answer.error:
                return answer
        except msgspec.ValidationError:
            pass
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            if LINE_START.startswith(line.text.strip("\0")[: len(LINE_START)]):
                return None
        raise BatchError(
            f"Line {line.number} of {self._path} is not an answer that `paceline batch` wrote. "
            "Delete that line, or choose another --output."
        )

    def _rewrite(self) -> None:
        """Replaces the file in one step, so that a kill or a full disk loses nothing."""
        target = self._path.resolve()
        descriptor, name = tempfile.mkstemp(prefix=".paceline-batch-", dir=target.parent)
        draft = Path(name)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.writelines(self._kept_lines())
                file.flush()
                os.fsync(descriptor)
                self._size = file.tell()
            shutil.copymode(target, draft)
            self._hold(draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
        if self._dropped:
            self._say(
                f"Removed {self._dropped:,} of the lines in {self._path}: damaged answers, or "
                "errors of lines that the input no longer has."
            )
