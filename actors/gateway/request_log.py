"""Writes the request log from a thread, so that a slow or full disk never holds up a token."""

import asyncio
import logging
from collections.abc import Mapping
from pathlib import Path

import msgspec
from prometheus_client import CollectorRegistry, Counter

from actors.gateway.accounts import Record
from actors.settings import StartupError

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
    gateways of one node can share it.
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
            await self.flush()
            if self._failing:
                await asyncio.sleep(RETRY_S)

    async def flush(self) -> None:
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
        with self._path.open("ab", buffering=0) as file:
            return file.write(lines)
