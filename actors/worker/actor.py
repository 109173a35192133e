"""The worker actor: owns one engine, and relays between it, the gateways and admission."""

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
    Reported,
    Resync,
    Run,
    Topic,
    Unusable,
    WorkerJoined,
)
from actors.common.ray_compat import name_of, prepare_replica
from actors.common.readiness import open_ready_port
from actors.common.replica import node_address, own_address
from actors.config.settings import EngineSettings, Timeouts
from actors.links.admission_link import AdmissionLink
from actors.links.link import Endpoint, Link
from actors.worker.compilers import CompilerMeter
from actors.worker.engine_process import describe_exit, start_engine
from actors.worker.watchdog import QUIET_S, Watchdog
from scheduler.worker.quarantine import Quarantine

logger = logging.getLogger("ray.serve")

WATCH_S = 0.25
# A request that admission placed just before it heard of a drain arrives within this time.
SETTLE_S = 0.5


class WorkerActor:
    """Holds the engine process. To the engine, each gateway's link is a numbered client."""

    async def __init__(  # type: ignore[misc]
        self,
        group: str,
        settings: EngineSettings,
        timeouts: Timeouts,
        admission: DeploymentHandle,
        model: ModelTerms = ModelTerms(),  # noqa: B008
    ) -> None:
        prepare_replica()
        self._engine, ready = await start_engine(settings)
        self._ready_port = await open_ready_port()
        self._timeouts = timeouts
        self._client_numbers = itertools.count(1)
        self._clients: dict[Link, int] = {}
        self._links: dict[int, Link] = {}
        self._quarantine: Quarantine[Run] = Quarantine()
        self._scrapes: deque[asyncio.Future[bytes]] = deque()
        self._busy = self._stopped = False
        self._demand = 0.0
        self._watchdog = Watchdog(timeouts.stall_s)
        self._joined = WorkerJoined(
            own_address(), group, os.getpid(), node_address(), ready, model.name
        )
        self._labels = {"replica": name_of(own_address())}
        self._labels |= {"model": model.name} if model.labelled else {}
        self._background = background = Background()
        self._endpoint = Endpoint(self, own_address(), timeouts.link_s, background)
        self._admission = AdmissionLink(self._endpoint, admission, self._join)
        background.start("link to admission", self._admission.run())
        background.start("relay from the engine", self._relay())
        background.start("watchdog", self._watch())

    async def check_health(self) -> None:
        self._background.check()

    async def wake(self) -> None:
        """A call that waits for a replica makes Serve scale a deployment up from zero."""

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {"demand": self._demand}

    async def __del__(self) -> None:
        """Serve's graceful stop. Streams that outlast it carry on elsewhere."""
        if not hasattr(self, "_admission") or self._stopped:
            return
        self._close_ready_port()
        self._engine.send(Drain())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._timeouts.drain_s):
                await asyncio.sleep(SETTLE_S)
                while self._busy and not self._stopped:  # noqa: ASYNC110
                    await asyncio.sleep(WATCH_S)
        await self._stop("The worker has stopped.", crashed=False)

    def receive(self, link: Link, message: Message) -> None:
        match message:
            case Run():
                if link not in self._clients:
                    self._clients[link] = next(self._client_numbers)
                    self._links[self._clients[link]] = link
                message.client = self._clients[link]
                self._busy = True
                self._start(self._quarantine.enter(message) if message.suspect else [message])
            case Abort(run_id):
                self._engine.send(message)
                self._start(self._quarantine.leave(lambda run: run.id == run_id))
            case Cleared(run_id):
                self._start(self._quarantine.leave(lambda run: run.id == run_id))
            case Unusable(reason):
                logger.error("This worker gets no requests. %s", reason)
            case Granted(demand=demand):
                self._demand = demand
                self._engine.send(message)

    def lost(self, link: Link) -> None:
        if (client := self._clients.pop(link, None)) is not None:
            del self._links[client]
            self._engine.send(Disconnect(client))
            self._start(self._quarantine.leave(lambda run: run.client == client))

    async def answer(self, topic: Topic) -> bytes:
        self._scrapes.append(scrape := self._endpoint.loop.create_future())
        self._engine.send(Ask(0, topic))
        return metrics.pack(metrics.unpack(await scrape), **self._labels)

    def _close_ready_port(self) -> None:
        if self._ready_port is not None:
            self._ready_port.close()

    def _start(self, runs: list[Run]) -> None:
        for run in runs:
            self._engine.send(run)

    def _join(self) -> None:
        self._admission.send(self._joined)
        self._engine.send(Resync())

    async def _relay(self) -> None:
        while (messages := await self._engine.receive()) is not None:
            for message in messages:
                match message:
                    case Answer(body=body):
                        # The engine's reader thread sends this, so it does not feed the watchdog.
                        self._scrapes.popleft().set_result(body)
                    case Output(client) | Began(client) | Heard(client=client) if (
                        client in self._links
                    ):
                        self._links[client].send(message)
                    case Reported(report):
                        self._watchdog.feed()
                        self._busy = report.all_running > 0
                        self._admission.send(message)
        await self._stop(describe_exit(await self._engine.stop()), crashed=True)

    async def _watch(self) -> None:
        compilers = await asyncio.to_thread(CompilerMeter, self._joined.engine.pid)
        while not self._watchdog.stalled(WATCH_S):
            if self._watchdog.silent_s >= QUIET_S and await asyncio.to_thread(compilers.advanced):
                self._watchdog.excuse()
            await asyncio.sleep(WATCH_S)
        reason = f"The engine made no progress for {self._watchdog.silent_s:.0f} s."
        await self._stop(reason, crashed=True)

    async def _stop(self, reason: str, *, crashed: bool) -> None:
        """Has the gateways move their streams, and Serve replace this worker."""
        if self._stopped:
            return
        self._stopped = True
        self._close_ready_port()
        self._background.fail(reason)
        logger.warning(reason)
        for link in self._clients:
            link.send(Leaving(crashed))
        await asyncio.gather(self._endpoint.close(), self._engine.stop())
        self._background.stop()
