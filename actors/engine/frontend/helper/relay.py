"""The gateway's side of its helper process: an ASGI application that relays to it."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from starlette.types import Receive, Scope, Send
from vllm.v1.engine import EngineCoreOutputs

from actors.api.caller import CALLER, Caller
from actors.api.errors import ApiError
from actors.api.generations import Generation, StreamOwner
from actors.api.memory import MemoryBudget
from actors.common.messages import EngineReady
from actors.engine.frontend.api import ApiServer
from actors.engine.frontend.helper import process, protocol
from actors.engine.frontend.helper.spawner import Spawner

# An idle helper is ended after this long, which returns all its memory. A new one takes about 1 s.
IDLE_S = 10
START_S = 120
# Starting this many streams takes the gateway a few milliseconds.
STARTS_AT_ONCE = 64
SCOPE_KEYS = "type", "http_version", "method", "scheme", "path", "root_path", "query_string"


@dataclass
class _Request:
    caller: Caller
    # The helper sends the next piece only when the last is delivered, so this stays short.
    replies: asyncio.Queue[protocol.Sent | protocol.Closed] = field(default_factory=asyncio.Queue)
    generation_ids: list[str] = field(default_factory=list)
    answered: bool = False


class Helper:
    """Holds the requests that are in the helper process, which runs only while it has had some.

    Create it before `api.start`, because that is when the gateway is copied.
    """

    def __init__(
        self, api: ApiServer, memory: MemoryBudget, spawner: Spawner | None = None
    ) -> None:
        """A gateway that serves must not be copied, so it gives a `spawner` from its start."""
        self.spawner = spawner or Spawner(functools.partial(process.main, api, memory))
        self._api = api
        self._memory = memory
        self._numbers = itertools.count()
        self._requests: dict[int, _Request] = {}
        self._generation_ids: set[str] = set()
        self._engines: list[EngineReady] = []
        self._channel: protocol.Channel | None = None
        self._connecting, self._sending = asyncio.Lock(), asyncio.Lock()
        self._reading: asyncio.Task[None] | None = None
        self._idle: asyncio.TimerHandle | None = None

    def attach(self, cluster: StreamOwner) -> None:
        self._cluster = cluster

    def follow(self, engines: Sequence[EngineReady]) -> None:
        """Call it when the workers or the adapters have changed."""
        self._engines = list(engines) or self._engines
        if self._channel is not None:
            self._channel.send(protocol.Changed(self._engines, self._api.adapters))

    def take_outputs(self, step: EngineCoreOutputs) -> None:
        """Removes the outputs of the helper's streams from a step, and passes them on."""
        if not self._generation_ids or self._channel is None:
            return
        if taken := [out for out in step.outputs if out.request_id in self._generation_ids]:
            step.outputs = [o for o in step.outputs if o.request_id not in self._generation_ids]
            theirs = EngineCoreOutputs(outputs=taken, timestamp=step.timestamp)
            self._channel.send(protocol.Outputs(theirs))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        number, caller = next(self._numbers), CALLER.get()
        assert caller.memory is not None
        channel = await self._connect()
        self._requests[number] = request = _Request(caller)
        portable = {key: scope[key] for key in (*SCOPE_KEYS, "headers") if key in scope}
        caches = caller.cache_scope, caller.cache_salt
        channel.send(
            protocol.Opened(number, portable, caller.memory.share, *caches, caller.is_spoken)
        )
        from_client = asyncio.create_task(self._relay_client(number, channel, receive))
        try:
            while isinstance(reply := await request.replies.get(), protocol.Sent):
                caller.error = caller.error or reply.error
                await send(reply.message)
                channel.send(protocol.Delivered(number))
            caller.error = caller.error or reply.error
            scope["state"]["request_metadata"] = reply.metadata
        finally:
            from_client.cancel()
            # If this task was cancelled, the helper's own must not wait for it.
            channel.send(protocol.Received(number, {"type": "http.disconnect"}))
            channel.send(protocol.Delivered(number))
            self._close(number)

    async def _connect(self) -> protocol.Channel:
        async with self._connecting:
            if self._idle is not None:
                self._idle.cancel()
            if self._channel is None:
                streams = await asyncio.open_connection(sock=self.spawner.start())
                self._channel = protocol.Channel(*streams)
                self._reading = asyncio.create_task(self._read(self._channel))
                self.follow(self._engines)
            return self._channel

    async def _relay_client(self, number: int, channel: protocol.Channel, receive: Receive) -> None:
        body, size = (await receive())["body"], protocol.PIECE_BYTES
        leaving = asyncio.ensure_future(receive())
        try:
            for start in range(0, len(body), size):
                piece = {"body": body[start : start + size], "more_body": start + size < len(body)}
                # One piece in a turn of the loop, and in the buffer, however many bodies there are.
                async with self._sending:
                    channel.send(protocol.Received(number, {"type": "http.request", **piece}))
                    with contextlib.suppress(ConnectionError):
                        await channel.writer.drain()
                    await asyncio.sleep(0)
            del body
            await leaving
        finally:
            leaving.cancel()
        self._client_left(number, channel)

    def _client_left(self, number: int, channel: protocol.Channel) -> None:
        request = self._requests[number]
        if len(self._requests) == 1 and not request.generation_ids and not request.answered:
            # It may be deep in parsing, from which only a kill brings it back.
            self._end(None)
        else:
            channel.send(protocol.Received(number, {"type": "http.disconnect"}))

    async def _read(self, channel: protocol.Channel) -> None:
        ready = None
        try:
            with contextlib.suppress(TimeoutError):
                ready = await asyncio.wait_for(channel.receive(), START_S)
            while ready and (message := await channel.receive()) is not None:
                match message:
                    case protocol.Started(number, generations):
                        await self._start(number, generations)
                    case protocol.Stopped(generation_id, cancelled):
                        self._cluster.stop(generation_id, cancelled=cancelled)
                    case protocol.Counted(iteration_stats):
                        self._api.record_metrics(iteration_stats)
                    case protocol.Sent(number) | protocol.Closed(number):
                        if request := self._requests.get(number):
                            request.answered = True
                            request.replies.put_nowait(message)
                        else:
                            channel.send(protocol.Delivered(number))  # Nobody waits for it.
                await asyncio.sleep(0)
        finally:
            if self._channel is channel:
                self._end(ApiError(503, "The process for heavy requests died.", retry_after_s=1))

    async def _start(self, number: int, generations: Sequence[Generation]) -> None:
        for count, generation in enumerate(generations, 1):
            if (request := self._requests.get(number)) is None:
                return
            CALLER.set(request.caller)
            request.generation_ids.append(generation.id)
            self._generation_ids.add(generation.id)
            self._cluster.start(generation)
            if count % STARTS_AT_ONCE == 0:
                await asyncio.sleep(0)

    def _close(self, number: int) -> None:
        for generation_id in self._requests.pop(number).generation_ids:
            self._generation_ids.discard(generation_id)
            self._cluster.stop(generation_id, cancelled=True)
        if not self._requests:
            if self._idle is not None:
                self._idle.cancel()
            self._idle = asyncio.get_running_loop().call_later(IDLE_S, self._end, None)

    def _end(self, error: ApiError | None) -> None:
        """Kills the helper process. Its requests end, with `error` if there is one."""
        channel, self._channel = self._channel, None
        if channel is None or self._reading is None:
            return
        self._reading.cancel()
        channel.writer.transport.abort()
        self.spawner.kill()
        self._memory.forget_helper()
        for number, request in self._requests.items():
            request.replies.put_nowait(protocol.Closed(number, None, error))
