"""The admission actor: passes messages to `scheduler.admission`, and its decisions on."""

import asyncio
import os
import time
from typing import Any

import msgspec

from actors.admission import status
from actors.admission.model import Joined, ModelAdmission
from actors.admission.starting import StartingReplicas
from actors.common import metrics
from actors.common.background import Background
from actors.common.messages import (
    SPAN_TOKENS,
    GatewayJoined,
    Message,
    Topic,
)
from actors.common.ray_compat import name_of, prepare_replica
from actors.common.replica import own_address
from actors.config.settings import Classes, TargetSettings, Timeouts
from actors.links.link import Endpoint, Link
from scheduler.admission.core import Admission
from scheduler.admission.fleet.lag import Lag
from scheduler.admission.queue.bounds import QueueLimits
from scheduler.admission.queue.quotas import Quotas
from scheduler.targets import Targets
from scheduler.tuning import TUNING


class AdmissionActor:
    """Holds each model that anyone has joined. It stores nothing that they cannot tell it again."""

    async def __init__(  # type: ignore[misc]
        self, limits: QueueLimits, timeouts: Timeouts, classes: Classes | None = None
    ) -> None:
        """`classes` stand for as long as the `user_config` does not give any."""
        prepare_replica()
        self._configured = {"classes": classes or {}}
        self._starting = StartingReplicas()
        # The wall clock orders this actor after the one that it replaces, with nothing stored.
        self._epoch = time.time_ns() // 10**6
        self._limits, self._quotas = limits, Quotas()
        self._targets = Targets()
        self._models: dict[str, ModelAdmission] = {}
        self._members: dict[Link, tuple[ModelAdmission, str]] = {}
        self._undecided: set[ModelAdmission] = set()
        self._background = Background()
        self._endpoint = Endpoint(self, own_address(), timeouts.link_s, self._background)
        self._background.start("grant timer", self._tick())

    async def check_health(self) -> None:
        self._background.check()

    async def reconfigure(self, user_config: dict[str, Any]) -> None:
        """Serve calls this at start-up, and again whenever the latency targets change."""
        self._targets = TargetSettings.model_validate(self._configured | user_config).targets
        for model in self._models.values():
            model.retarget(self._targets)
        self._announce()

    async def address(self) -> str:
        return self._endpoint.address

    async def __del__(self) -> None:
        if hasattr(self, "_endpoint"):
            self._background.stop()
            await self._endpoint.close()

    def receive(self, link: Link, message: Message) -> None:
        if isinstance(message, Joined):
            self._join(link, message)
            return
        model, address = self._members[link]
        if model.receive(address, message):
            self._announce()
        if not self._undecided:
            # One pass of decisions serves all the messages that have come in this turn.
            self._background.soon("placement of requests", self._decide)
        self._undecided.add(model)

    def lost(self, link: Link) -> None:
        if member := self._members.pop(link, None):
            model, address = member
            model.leave(address)
            if not model.links:
                del self._models[model.terms.name]
            if not self._endpoint.closed:
                self._announce()

    async def answer(self, topic: Topic) -> bytes:
        starting = await self._starting.latest()
        models = list(self._models.values())
        cluster = status.describe(models, self._targets, starting, os.getpid())
        if topic == "status":
            return msgspec.json.encode(cluster)
        labelled = any(model.terms.labelled for model in models)
        name = name_of(self._endpoint.address)
        return metrics.pack(status.gauges(cluster, labelled), admission=name)

    def _join(self, link: Link, joined: Joined) -> None:
        name = joined.model.name if isinstance(joined, GatewayJoined) else joined.model
        if name in self._models and (stale := self._models[name].links.get(joined.address)):
            stale.close()
        if name not in self._models:
            core = Admission(
                self._targets, self._limits, self._epoch, SPAN_TOKENS, Lag(), self._quotas
            )
            self._models[name] = ModelAdmission(name, core)
        model = self._models[name]
        self._members[link] = model, joined.address
        model.join(link, joined)
        model.retarget(self._targets)
        if isinstance(joined, GatewayJoined):
            self._announce()

    def _announce(self) -> None:
        everyone = list(dict.fromkeys(address for _, address in self._members.values()))
        names = {
            name for m in self._models.values() for known in m.names.values() for name in known
        }
        for model in self._models.values():
            model.announce(everyone, sorted(names))

    def _decide(self) -> None:
        while self._undecided:
            self._undecided.pop().decide()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TUNING.admission_tick_ms / 1000)
            for model in self._models.values():
                model.decide()
                model.renew_grants()
