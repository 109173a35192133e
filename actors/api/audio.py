"""A request's audio, on its way from a speaker's link to the response."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from scheduler.audio import Playback


@dataclass(slots=True)
class Audio:
    """Holds the chunks that the client has yet to take. The longest answer bounds them."""

    voice: str
    format: str
    live: bool
    frames: int = 0
    playback: Playback = field(default_factory=Playback)
    is_whole: bool = False
    is_cut: bool = False
    """The speaker stopped at the longest that an answer may be."""
    stop: Callable[[], None] | None = None
    """Frees its speaker."""
    _chunks: asyncio.Queue[bytes | None] = field(default_factory=asyncio.Queue)

    def add(self, pcm: bytes) -> None:
        self._chunks.put_nowait(pcm)

    def end(self) -> None:
        self._chunks.put_nowait(None)

    async def chunks(self) -> AsyncIterator[bytes]:
        while (pcm := await self._chunks.get()) is not None:
            yield pcm
