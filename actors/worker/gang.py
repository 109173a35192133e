"""A replica that spans nodes has a worker on each, in one of Serve's gangs.

The first worker alone deals with admission and the gateways, so that to them the replica is one
thing and fails as one. The others only run engines for it.
"""

import asyncio
import itertools
import os

import msgspec

from actors.common.background import Background
from actors.common.messages import (
    EngineExited,
    Following,
    Launched,
    Message,
    Relayed,
    StartEngine,
    StopEngine,
    Topic,
    decode,
    encode,
)
from actors.common.readiness import open_ready_port
from actors.common.replica import node_address, own_address
from actors.config.settings import EngineSettings, StartupError, Timeouts
from actors.links.link import Endpoint, Link
from actors.worker.compilers import CompilerMeter
from actors.worker.engine_process import EngineProcess

RETRY_S = 0.5
FIRST_IS_GONE = "The first worker of this replica has stopped."


class RemoteEngine:
    """An engine on another node, with the methods of an `EngineProcess`."""

    def __init__(self, id: int, link: Link) -> None:
        self.link = link
        self._id = id
        self.batches: asyncio.Queue[list[Message] | None] = asyncio.Queue()
        """The worker takes each as it comes, so no more wait here than its link has delivered."""
        self._status: asyncio.Future[int | None] = asyncio.get_running_loop().create_future()

    def send(self, message: Message) -> None:
        self.link.send(Relayed(self._id, encode([message])))

    async def receive(self) -> list[Message] | None:
        return await self.batches.get()

    async def stop(self) -> int | None:
        """None if its node is out of reach."""
        self.link.send(StopEngine(self._id))
        return await asyncio.shield(self._status)

    def exited(self, status: int | None) -> None:
        if not self._status.done():
            self._status.set_result(status)
            self.batches.put_nowait(None)


class Followers:
    """The first worker's hold on the others, and on the engines that they run."""

    def __init__(self, count: int) -> None:
        self.addresses: dict[int, str] = {}
        """Of each one's node, by its number in the gang."""
        self._count = count
        self._links: dict[int, Link] = {}
        self._engines: dict[int, RemoteEngine] = {}
        self._ids = itertools.count()
        self._complete = asyncio.Event()

    async def gather(self) -> None:
        """Serve starts them together with this worker, and stops it if one of them fails."""
        if self._count:
            await self._complete.wait()

    def start(self, settings: EngineSettings) -> RemoteEngine:
        id, link = next(self._ids), self._links[settings.place.node]
        engine = self._engines[id] = RemoteEngine(id, link)
        link.send(StartEngine(id, msgspec.json.encode(settings)))
        if link.closed.is_set():
            engine.exited(None)
        return engine

    async def launched(self, failure: str | None) -> None:
        for link in self._links.values():
            link.send(Launched(failure))
            await link.flush()

    async def are_compiling(self) -> bool:
        return any(await asyncio.gather(*(link.ask("compilers") for link in self._links.values())))

    def receive(self, link: Link, message: Message) -> None:
        match message:
            case Following(node, address):
                self._links[node], self.addresses[node] = link, address
                if len(self._links) == self._count:
                    self._complete.set()
            case Relayed(id, batch):
                self._engines[id].batches.put_nowait(decode(batch))
            case EngineExited(id, status):
                self._engines[id].exited(status)

    def lost(self, link: Link) -> None:
        for engine in self._engines.values():
            if engine.link is link:
                engine.exited(None)


class Follower:
    """Holds the engines that the first worker has asked for, for as long as their link lasts."""

    demand, gives_way = 0.0, False

    def __init__(self, timeouts: Timeouts) -> None:
        self.background = Background()
        self._endpoint = Endpoint(self, own_address(), timeouts.link_s, self.background)
        self._engines: dict[int, EngineProcess] = {}
        self._tasks: set[asyncio.Task[object]] = set()
        self._starts: dict[int, asyncio.Task[EngineProcess]] = {}
        self._launched: asyncio.Future[str | None] = self._endpoint.loop.create_future()
        self._link: Link | None = None
        self._ready_port: asyncio.Server | None = None

    async def start(self, node: int, first: str) -> None:
        self._compilers = await asyncio.to_thread(CompilerMeter, os.getpid())
        while self._link is None:
            link = self._endpoint.connect(first)
            await link.settled.wait()
            if link.closed.is_set():
                await asyncio.sleep(RETRY_S)
            else:
                self._link = link
        self._link.send(Following(node, node_address()))
        if failure := await self._launched:
            raise StartupError(failure)
        self._ready_port = await open_ready_port()

    async def drain(self) -> None:
        """Serve stops a whole gang at once, and the first worker says when its streams are done."""
        if self._link is not None:
            await self._link.closed.wait()
            await asyncio.gather(*self._tasks)
        self.background.stop()

    def receive(self, link: Link, message: Message) -> None:
        match message:
            case StartEngine(id, encoded):
                settings = msgspec.json.decode(encoded, type=EngineSettings)
                self._starts[id] = asyncio.create_task(EngineProcess.start(settings))
                self._keep(asyncio.create_task(self._relay(link, id)))
            case Relayed(id, batch):
                for inner in decode(batch):
                    self._engines[id].send(inner)
            case StopEngine(id):
                self._keep(asyncio.create_task(self._stop(id)))
            case Launched(failure):
                self._launched.set_result(failure)

    def lost(self, link: Link) -> None:
        if link is not self._link:
            return
        self.background.fail(FIRST_IS_GONE)
        if not self._launched.done():
            self._launched.set_result(FIRST_IS_GONE)
        if self._ready_port is not None:
            self._ready_port.close()
        for id in self._starts:
            self._keep(asyncio.create_task(self._stop(id)))

    async def answer(self, topic: Topic) -> bytes:
        return b"yes" if await asyncio.to_thread(self._compilers.advanced) else b""

    async def _relay(self, link: Link, id: int) -> None:
        engine = self._engines[id] = await self._starts[id]
        while (messages := await engine.receive()) is not None:
            link.send(Relayed(id, encode(messages)))
        link.send(EngineExited(id, await engine.stop()))

    async def _stop(self, id: int) -> None:
        await (await self._starts[id]).stop()

    def _keep(self, task: asyncio.Task[object]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
