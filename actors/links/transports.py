"""The two ways in which a link's batch reaches another actor.

A Ray actor call reaches any node, under Ray's authentication, and costs milliseconds of CPU. A Unix
socket costs far less. Its name is abstract, so it is found only from the same machine or
pod, and each end makes sure that the other is the same user.
"""

import asyncio
import contextlib
import hashlib
import os
import socket
import struct
from collections.abc import Awaitable, Callable

from actors.common.ray_compat import remote_caller
from actors.links.frames import framed, read_frame

_CREDENTIALS = struct.Struct("3i")

Deliver = Callable[[bytes], bool]
"""Takes a parcel, in the receiving actor, and says whether its link is still open."""
Carry = Callable[[bytes], Awaitable[bool]]


async def by_ray(address: str, deliver: Callable[[object, bytes], bool]) -> Carry:
    call = await asyncio.to_thread(remote_caller, address)
    return lambda parcel: call(deliver, parcel)


async def by_socket(address: str, cleanup: contextlib.ExitStack) -> Carry | None:
    """None if the actor is not on this machine."""
    # Serve runs on uvloop, which cannot itself connect to an abstract name.
    connection = socket.socket(socket.AF_UNIX)
    connection.setblocking(False)
    if connection.connect_ex(_socket_name(address)):
        connection.close()
        return None
    reader, writer = await asyncio.open_unix_connection(sock=connection)
    cleanup.callback(writer.transport.abort)
    if not _same_user(writer):
        return None

    async def carry(parcel: bytes) -> bool:
        writer.write(framed(parcel))
        return await reader.readexactly(1) == b"\1"

    return carry


def listen(address: str, deliver: Deliver) -> asyncio.Task[None]:
    """Opens the socket at once. The task answers its connections until it is cancelled."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(EOFError, OSError):
            allowed = _same_user(writer)
            while allowed:
                writer.write(bytes([deliver(await read_frame(reader))]))

    listener = socket.socket(socket.AF_UNIX)
    listener.bind(_socket_name(address))
    listener.listen(socket.SOMAXCONN)

    async def serve() -> None:
        server = await asyncio.start_unix_server(answer, sock=listener, backlog=socket.SOMAXCONN)
        with contextlib.closing(server):
            await asyncio.Event().wait()

    return asyncio.create_task(serve())


def _socket_name(address: str) -> str:
    # An actor's name may be longer than a socket's can be.
    return f"\0paceline-{hashlib.sha256(address.encode()).hexdigest()}"


def _same_user(writer: asyncio.StreamWriter) -> bool:
    connection = writer.get_extra_info("socket")
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user, _ = _CREDENTIALS.unpack(credentials)
    return bool(user == os.geteuid())
