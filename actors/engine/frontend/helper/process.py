"""The helper process's own side: vLLM's routes, with the gateway in place of the cluster."""

import asyncio
import os
import socket
from dataclasses import dataclass, field
from typing import Any

import torch
from starlette.types import ASGIApp, Message

from actors.api.caller import CALLER, Caller
from actors.api.garbage import allow_full_scans
from actors.api.generations import Generation
from actors.api.memory import MemoryAccount, MemoryBudget
from actors.engine.frontend.api import ApiServer
from actors.engine.frontend.helper import protocol
from actors.engine.frontend.remote_core import RemoteCore


@dataclass
class _Request:
    number: int
    from_client: asyncio.Queue[Message] = field(default_factory=asyncio.Queue)
    delivered: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[None] | None = None


@dataclass
class _HelperCaller(Caller):
    request: int = 0


def main(api: ApiServer, memory: MemoryBudget, connection: socket.socket) -> None:
    memory.become_helper()
    allow_full_scans(True)  # The gateway may have been busy when it was copied.
    torch.set_num_threads(1)  # A team of threads may not have survived the fork.

    async def serve() -> None:
        channel = protocol.Channel(*await asyncio.open_connection(sock=connection))
        await _Server(api, memory, channel).run()

    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        runner.run(serve())


class _Server:
    """It is the engine client's `StreamOwner`, and the logger of its metrics."""

    def __init__(self, api: ApiServer, memory: MemoryBudget, channel: protocol.Channel) -> None:
        self._api = api
        self._memory = memory
        self._channel = channel
        self._requests: dict[int, _Request] = {}
        self._starting: dict[int, list[Generation]] = {}

    async def run(self) -> None:
        core = RemoteCore(self)
        app = await self._api.start(core, self)
        self._api.record_metrics_with(self)
        self._send(protocol.Ready(os.getpid()))
        while (message := await self._channel.receive()) and not self._api.broken:
            match message:
                case protocol.Outputs(step):
                    core.put(step)
                case protocol.Changed(engines, adapters):
                    self._api.set_adapters(adapters)
                    if engines:
                        self._api.follow(engines)
                case protocol.Opened(number):
                    self._requests[number] = request = _Request(number)
                    request.task = asyncio.create_task(self._serve(app, request, message))
                case protocol.Received(number, received) if number in self._requests:
                    self._requests[number].from_client.put_nowait(received)
                case protocol.Delivered(number) if number in self._requests:
                    self._requests[number].delivered.set()

    async def _serve(self, app: ASGIApp, request: _Request, opened: protocol.Opened) -> None:
        memory, state = MemoryAccount(self._memory), dict[str, Any]()
        memory.share = opened.memory_share
        CALLER.set(caller := _HelperCaller(request=request.number, memory=memory))
        caller.cache_scope, caller.cache_salt = opened.cache_scope, opened.cache_salt
        caller.is_spoken = opened.is_spoken

        async def send(message: Message) -> None:
            for piece in _pieces(message):
                request.delivered.clear()
                self._send(protocol.Sent(request.number, piece, caller.error))
                await request.delivered.wait()

        try:
            await app(opened.scope | {"state": state}, request.from_client.get, send)  # type: ignore[operator]
        finally:
            memory.close()
            del self._requests[request.number]
            self._send(protocol.Closed(request.number, state.get("request_metadata"), caller.error))

    def start(self, job: Generation) -> None:
        """A prompt's choices go in one message, so that their shared bytes cross once."""
        caller = CALLER.get()
        assert isinstance(caller, _HelperCaller)
        if not self._starting:
            asyncio.get_running_loop().call_soon(self._send_starts)
        self._starting.setdefault(caller.request, []).append(job)

    def stop(self, job_id: str, *, cancelled: bool) -> None:
        self._send(protocol.Stopped(job_id, cancelled))

    def record(self, iteration_stats: Any, **_: Any) -> None:
        if iteration_stats is not None:
            self._send(protocol.Counted(iteration_stats))

    def _send(self, message: object) -> None:
        self._send_starts()
        self._channel.send(message)

    def _send_starts(self) -> None:
        while self._starting:
            self._channel.send(protocol.Started(*self._starting.popitem()))


def _pieces(message: Message) -> list[Message]:
    body, size = message.get("body", b""), protocol.PIECE_BYTES
    if len(body) <= size:
        return [message]
    starts = range(0, len(body), size)
    pieces: list[Message] = [
        {**message, "body": body[start : start + size], "more_body": True} for start in starts
    ]
    pieces[-1]["more_body"] = message.get("more_body", False)
    return pieces
