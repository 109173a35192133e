"""What a gateway and its helper say to each other. Both are one program, so it is pickled."""

import asyncio
import pickle
from typing import Any, NamedTuple

from starlette.types import Message, Scope

from actors.api.errors import ApiError
from actors.api.generations import Generation
from actors.common.messages import EngineReady
from actors.links.frames import framed, read_frame

# Bodies cross in pieces of this size, each of which takes the gateway about a millisecond.
PIECE_BYTES = 1 << 20


class Opened(NamedTuple):
    request: int
    scope: Scope
    memory_share: float
    cache_scope: str
    cache_salt: str | None
    is_spoken: bool


class Received(NamedTuple):
    """From the client: a piece of the body, or word that it has gone."""

    request: int
    message: Message


class Delivered(NamedTuple):
    """The client has taken the last `Sent`, so the next may come."""

    request: int


class Outputs(NamedTuple):
    step: Any


class Changed(NamedTuple):
    engines: list[EngineReady]
    adapters: dict[str, Any]


class Ready(NamedTuple):
    """From the helper, as are all that follow."""

    pid: int


class Started(NamedTuple):
    """The choices of a prompt share its bytes."""

    request: int
    generations: list[Generation]


class Stopped(NamedTuple):
    generation_id: str
    cancelled: bool


class Sent(NamedTuple):
    request: int
    message: Message
    error: ApiError | None


class Closed(NamedTuple):
    request: int
    metadata: Any
    error: ApiError | None


class Counted(NamedTuple):
    """One step's share of the `vllm:*` metrics."""

    iteration_stats: Any


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self.writer = writer

    def send(self, message: object) -> None:
        if not self.writer.is_closing():
            self.writer.write(framed(pickle.dumps(message)))

    async def receive(self) -> object | None:
        """None once the other process has gone."""
        try:
            message: object = pickle.loads(await read_frame(self._reader))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None
        return message
