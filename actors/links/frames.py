"""How bytes cross a socket between two of our processes: their length, and then themselves."""

import asyncio
import struct
from collections.abc import Sequence

from actors.common.messages import Message, encode

FRAME_HEADER = struct.Struct("!Q")


def framed(body: bytes) -> bytes:
    return FRAME_HEADER.pack(len(body)) + body


def frame(messages: Sequence[Message]) -> bytes:
    return framed(encode(messages))


async def read_frame(reader: asyncio.StreamReader) -> bytes:
    (size,) = FRAME_HEADER.unpack(await reader.readexactly(FRAME_HEADER.size))
    return await reader.readexactly(size)
