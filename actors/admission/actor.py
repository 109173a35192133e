"""The admission actor: passes messages to `scheduler.admission`, and its decisions on."""

import asyncio
import os
import time
from typing import Any

import msgspec

from actors import metrics
from actors.admission import status
from actors.admission.starting import StartingReplicas
from actors.background import Background
from actors.links.link import Endpoint, Link
from actors.messages import (
    SPAN_TOKENS,
    Cancel,
    CutOff,
    GatewayJoined,
    Granted,
    Jittered,
    Message,
    Placed,
    Refused,
    Reported,
    Roster,
    Submit,
    Topic,
    Used,
    WorkerJoined,
)
from actors.ray_compat import name_of, prepare_replica
from actors.replica import now_ms, own_address
from actors.settings import Classes, TargetSettings, Timeouts
from scheduler.admission.bounds import QueueLimits
from scheduler.admission.core import Admission
from scheduler.admission.lag import Lag
from scheduler.messages import Refusal
from scheduler.targets import Targets
from scheduler.tuning import TUNING


class AdmissionActor:
    """Holds a link to each gateway and worker. It stores nothing that they cannot tell it again."""

    async def __init__(  # type: ignore[misc]
        self, limits: QueueLimits, timeouts: Timeouts, classes: Classes | None = None
    ) -> None:
        """`classes` stand for as long as the `user_config` does not give any."""
        prepare_replica()
        self._configured = {"classes": classes or {}}
        self._starting = StartingReplicas()
        # The wall clock orders this actor after the one that it replaces, with nothing stored.
        epoch = time.time_ns() // 10**6
        self._core = Admission(Targets(), limits, epoch, SPAN_TOKENS, Lag())
        self._links: dict[str, Link] = {}
        self._addresses: dict[Link, str] = {}
        self._workers: dict[str, WorkerJoined] = {}
        self._gateways: dict[str, GatewayJoined] = {}
        self._deciding = False
        self._background = Background()
        self._endpoint = Endpoint(self, own_address(), timeouts.link_s, self._background)
        self._background.start("grant timer", self._tick())

    async def check_health(self) -> None:
        self._background.check()

    async def reconfigure(self, user_config: dict[str, Any]) -> None:
        """Serve calls this at start-up, and again whenever the latency targets change."""
        self._core.retarget(TargetSettings.model_validate(self._configured | user_config).targets)
        self._announce()

    async def address(self) -> str:
        return self._endpoint.address

    async def __del__(self) -> None:
        if hasattr(self, "_endpoint"):
            self._background.stop()
            await self._endpoint.close()

    def receive(self, link: Link, message: Message) -> None:
        match message:
            case Reported(report):
                if self._core.report(self._addresses[link], report, now_ms()):
                    self._announce()
            case Submit(ticket):
                if refusal := self._core.submit(ticket, now_ms()):
                    link.send(Refused(refusal))
            case Cancel(ticket_id):
                self._core.cancel(ticket_id)
            case Used(usages):
                self._core.used(usages, now_ms())
            case CutOff(workers):
                self._core.cut_off(self._addresses[link], workers)
            case Jittered(peak_ms):
                self._core.jittered(peak_ms)
            case WorkerJoined(address):
                self._adopt(link, address)
                self._workers[address] = message
            case GatewayJoined(address):
                self._adopt(link, address)
                self._gateways[address] = message
                self._announce()
        if not self._deciding:
            # One pass of decisions serves all the messages that have come in this turn.
            self._deciding = True
            self._background.soon("placement of requests", self._decide)

    def lost(self, link: Link) -> None:
        if (address := self._addresses.pop(link, None)) is None:
            return
        del self._links[address]
        if self._gateways.pop(address, None):
            self._core.drop_gateway(address)
        if self._workers.pop(address, None):
            self._core.remove_replica(address)
        if not self._endpoint.closed:
            self._announce()

    async def answer(self, topic: Topic) -> bytes:
        starting = await self._starting.by_group()
        cluster = status.describe(self._core, self._workers, self._gateways, starting, os.getpid())
        if topic == "status":
            return msgspec.json.encode(cluster)
        return metrics.pack(status.gauges(cluster), admission=name_of(self._endpoint.address))

    def _adopt(self, link: Link, address: str) -> None:
        if stale := self._links.get(address):
            stale.close()
        self._links[address], self._addresses[link] = link, address

    def _announce(self) -> None:
        serving = [self._workers[worker] for worker in self._core.serving()]
        roster = Roster(serving, list(self._links), self._core.targets)
        for gateway in self._gateways:
            self._links[gateway].send(roster)

    def _decide(self) -> None:
        self._deciding = False
        for decision in self._core.decide(now_ms()):
            message = Refused(decision) if isinstance(decision, Refusal) else Placed(decision)
            self._links[decision.gateway].send(message)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TUNING.admission_tick_ms / 1000)
            self._decide()
            for worker, grant, demand in self._core.renew_grants(now_ms()):
                self._links[worker].send(Granted(grant, demand))
