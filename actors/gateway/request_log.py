"""Writes the request log from a thread, so that a slow or full disk never holds up a token."""

import asyncio
import contextlib
import fcntl
import logging
import os
from collections.abc import Mapping
from pathlib import Path

import msgspec
from prometheus_client import CollectorRegistry, Counter

from actors.api.record import Record
from actors.config.settings import StartupError

logger = logging.getLogger("ray.serve")

# About 40,000 lines. Past this, lines are counted and dropped.
MOST_PENDING_BYTES = 16 * 2**20
RETRY_S = 1.0


def check_writable(path: Path) -> None:
    try:
        path.open("ab").close()
    except OSError as error:
        raise StartupError(f"Cannot write the request log {path}: {error.strerror}.") from None


class RequestLog:
    """Holds the lines that are not yet on disk.

    The file is opened for each write, in append mode. So it can be rotated by renaming it, and the
    gateways of one node can share it. A write leaves only whole lines in it.
    """

    def __init__(self, path: Path, registry: CollectorRegistry) -> None:
        check_writable(path)
        self._path = path
        self._pending = bytearray()
        self._has_lines = asyncio.Event()
        self._writing = asyncio.Lock()
        self._failing = False
        self._dropped = Counter(
            "paceline_request_log_dropped",
            "Lines that were lost because the request log could not be written.",
            registry=registry,
        )

    def add(self, record: Record, _headers: Mapping[str, str]) -> None:
        line = msgspec.json.encode(record) + b"\n"
        if len(self._pending) + len(line) > MOST_PENDING_BYTES:
            self._dropped.inc()
        else:
            self._pending += line
            self._has_lines.set()

    async def run(self) -> None:
        while True:
            await self._has_lines.wait()
            await self._write()
            if self._failing:
                await asyncio.sleep(RETRY_S)

    async def flush(self) -> None:
        """For a gateway that is stopping: what cannot be written now is lost."""
        await self._write()
        async with self._writing:
            if self._failing and (lost := self._pending.count(b"\n")):
                logger.error("%d lines of the request log are lost.", lost)
                self._dropped.inc(lost)
                self._pending.clear()

    async def _write(self) -> None:
        """What cannot be written stays pending, for the next try."""
        async with self._writing:
            try:
                while self._pending:
                    written = await asyncio.to_thread(self._append, bytes(self._pending))
                    del self._pending[:written]
            except OSError as error:
                if not self._failing:
                    logger.error("Cannot write the request log: %s.", error.strerror)
                self._failing = True
            else:
                self._failing = False
                self._has_lines.clear()

    def _append(self, lines: bytes) -> int:
        """Returns how many bytes of whole lines it wrote, and raises if that is none."""
        with self._path.open("ab", buffering=0) as file:
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            if self._ends_within_a_line():
                file.write(b"\n")
            written = 0
            try:
                while written < len(lines):
                    written += file.write(lines[written:])
            except OSError:
                whole = lines.rfind(b"\n", 0, written) + 1
                with contextlib.suppress(OSError):  # A pipe or an append-only file cannot shrink.
                    file.truncate(os.fstat(file.fileno()).st_size - (written - whole))
                if not whole:
                    raise
                return whole
            return written

    def _ends_within_a_line(self) -> bool:
        """A gateway that was killed in a write leaves it so. No later line may join that part."""
        with contextlib.suppress(OSError):
            if size := self._path.stat().st_size:
                with self._path.open("rb") as file:
                    return os.pread(file.fileno(), 1, size - 1) != b"\n"
        return False
