"""A replica's first worker, or its only one: relays between engines, gateways and admission."""

import asyncio
import contextlib
import itertools
import logging
import os
from collections import deque

from ray.serve.handle import DeploymentHandle

from actors.common import metrics
from actors.common.background import Background
from actors.common.messages import (
    Abort,
    Answer,
    Ask,
    Began,
    Cleared,
    Disconnect,
    Drain,
    Granted,
    Heard,
    Leaving,
    Message,
    ModelTerms,
    Output,
    Released,
    Reported,
    Resync,
    Run,
    Topic,
    Unusable,
    Wake,
    WorkerJoined,
)
from actors.common.ray_compat import name_of
from actors.common.readiness import open_ready_port
from actors.common.replica import node_address, own_address
from actors.config.settings import EngineSettings, StartupError, Timeouts
from actors.links.admission_link import AdmissionLink
from actors.links.link import Endpoint, Link
from actors.worker.compilers import CompilerMeter
from actors.worker.engine_process import describe_exit
from actors.worker.gang import Followers
from actors.worker.launch import Engine, Started, as_one, launch
from actors.worker.watchdog import QUIET_S, Watchdog
from scheduler.gateway.fallback import rank_for
from scheduler.worker.quarantine import Quarantine

logger = logging.getLogger("ray.serve")

WATCH_S = 0.25
# A request that admission placed just before it heard of a drain arrives within this time.
SETTLE_S = 0.5


class _Rank:
    def __init__(self, engine: Engine, stall_s: float) -> None:
        self.engine = engine
        self.watchdog = Watchdog(stall_s)
        self.scrapes: deque[asyncio.Future[bytes]] = deque()
        self.requests = 0
        """As it last reported, with those sent to it since."""


class Leader:
    """Holds the replica's engines. To them, each gateway's link is a numbered client."""

    def __init__(self, settings: EngineSettings, timeouts: Timeouts) -> None:
        self.demand = 0.0
        """Its part of the workers that the load needs."""
        self.gives_way = False
        self.background = Background()
        self._settings, self._timeouts = settings, timeouts
        self._followers = Followers(settings.layout.nodes - 1)
        self._client_numbers = itertools.count(1)
        self._clients: dict[Link, int] = {}
        self._links: dict[int, Link] = {}
        self._quarantine: Quarantine[Run] = Quarantine()
        self._released = self._stopped = False
        self._endpoint = Endpoint(self, own_address(), timeouts.link_s, self.background)

    async def start(self, group: str, admission: DeploymentHandle, model: ModelTerms) -> None:
        await self._followers.gather()
        try:
            self._engines = engines = await launch(self._settings, self._followers)
        except StartupError as error:
            await self._followers.launched(str(error))
            raise
        await self._followers.launched(None)
        self._ready_port = await open_ready_port()
        nodes = {0: node_address()} | dict(sorted(self._followers.addresses.items()))
        ranks = [started for started in engines if started.schedules]
        self._ranks = [_Rank(started.engine, self._timeouts.stall_s) for started in ranks]
        self._joined = WorkerJoined(
            *(own_address(), group, os.getpid(), nodes[0], as_one(engines), model.name),
            nodes=list(nodes.values()),
            ranks=[(nodes[started.place.node], started.ready.pid) for started in ranks],
        )
        self._labels = {"replica": name_of(own_address())}
        self._labels |= {"model": model.name} if model.labelled else {}
        self._admission = AdmissionLink(self._endpoint, admission, self._join)
        self.background.start("link to admission", self._admission.run())
        for started in engines:
            self.background.start("relay from an engine", self._relay(started))
        self.background.start("watchdog", self._watch())

    async def drain(self) -> None:
        """Streams that outlast it carry on elsewhere."""
        if self._stopped:
            return
        await self._admission.await_release(lambda: self._released or self._stopped)
        self._close_ready_port()
        self._tell_ranks(Drain())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._timeouts.drain_s):
                await asyncio.sleep(SETTLE_S)
                while any(r.requests for r in self._ranks) and not self._stopped:  # noqa: ASYNC110
                    await asyncio.sleep(WATCH_S)
        await self._stop("The worker has stopped.", crashed=False)

    def receive(self, link: Link, message: Message) -> None:
        match message:
            case Run():
                if link not in self._clients:
                    self._clients[link] = next(self._client_numbers)
                    self._links[self._clients[link]] = link
                message.client = self._clients[link]
                self._start(self._quarantine.enter(message) if message.suspect else [message])
            case Abort(run_id):
                self._tell_ranks(message)
                self._start(self._quarantine.leave(lambda run: run.id == run_id))
            case Cleared(run_id):
                self._start(self._quarantine.leave(lambda run: run.id == run_id))
            case Unusable(reason):
                logger.error("This worker gets no requests. %s", reason)
            case Released():
                self._released = True
            case Granted(_, demand, gives_way):
                self.demand, self.gives_way = demand * len(self._joined.nodes), gives_way
                self._tell_ranks(message)
            case _:
                self._followers.receive(link, message)

    def lost(self, link: Link) -> None:
        self._followers.lost(link)
        if (client := self._clients.pop(link, None)) is not None:
            del self._links[client]
            self._tell_ranks(Disconnect(client))
            self._start(self._quarantine.leave(lambda run: run.client == client))

    async def answer(self, topic: Topic) -> bytes:
        scrapes = [self._endpoint.loop.create_future() for _ in self._ranks]
        for rank, scrape in zip(self._ranks, scrapes, strict=True):
            rank.scrapes.append(scrape)
        self._tell_ranks(Ask(0, topic))
        families = []
        for number, scrape in enumerate(scrapes):
            own = {"rank": str(number)} if len(scrapes) > 1 else {}
            families += metrics.labelled(metrics.unpack(await scrape), **own)
        return metrics.pack(families, **self._labels)

    def _close_ready_port(self) -> None:
        if self._ready_port is not None:
            self._ready_port.close()

    def _tell_ranks(self, message: Message) -> None:
        for rank in self._ranks:
            rank.engine.send(message)

    def _start(self, runs: list[Run]) -> None:
        for run in runs:
            rank = self._ranks[rank_for(run.placement, [r.requests for r in self._ranks])]
            rank.requests += 1
            rank.engine.send(run)

    def _join(self) -> None:
        self._admission.send(self._joined)
        self._tell_ranks(Resync())

    async def _relay(self, started: Started) -> None:
        engine, rank = started.engine, self._ranks[started.place.rank]
        while (messages := await engine.receive()) is not None:
            for message in messages:
                match message:
                    case Answer(body=body):
                        # The engine's reader thread sends this, so it does not feed the watchdog.
                        rank.scrapes.popleft().set_result(body)
                    case Output(client) | Began(client) | Heard(client=client) if (
                        client in self._links
                    ):
                        self._links[client].send(message)
                    case Reported(report):
                        rank.watchdog.feed()
                        rank.requests = report.all_running
                        self._admission.send(message)
                    case Wake():
                        self._tell_ranks(message)
        await self._stop(describe_exit(await engine.stop()), crashed=True)

    async def _watch(self) -> None:
        """While one rank compiles or hangs, all the others wait for it."""
        compilers = await asyncio.to_thread(CompilerMeter, os.getpid())
        watchdogs = [rank.watchdog for rank in self._ranks]
        while not [watchdog for watchdog in watchdogs if watchdog.stalled(WATCH_S)]:
            if any(watchdog.silent_s >= QUIET_S for watchdog in watchdogs) and (
                await asyncio.to_thread(compilers.advanced) or await self._followers.are_compiling()
            ):
                for watchdog in watchdogs:
                    watchdog.excuse()
            await asyncio.sleep(WATCH_S)
        silent_s = max(watchdog.silent_s for watchdog in watchdogs)
        await self._stop(f"The engine made no progress for {silent_s:.0f} s.", crashed=True)

    async def _stop(self, reason: str, *, crashed: bool) -> None:
        """Has the gateways move their streams, and Serve replace this replica."""
        if self._stopped:
            return
        self._stopped = True
        self._close_ready_port()
        self.background.fail(reason)
        logger.warning(reason)
        for link in self._clients:
            link.send(Leaving(crashed))
        await asyncio.gather(
            self._endpoint.close(), *(each.engine.stop() for each in self._engines)
        )
        self.background.stop()
