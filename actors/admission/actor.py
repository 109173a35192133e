"""The admission actor: passes messages to `scheduler.admission`, and its decisions on."""

import asyncio
import os
import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import msgspec

from actors.admission import status
from actors.admission.model import Joined, ModelAdmission
from actors.admission.serve_view import ServeWatch
from actors.common import metrics
from actors.common.background import Background
from actors.common.clock import now_ms
from actors.common.messages import (
    SPAN_TOKENS,
    Configured,
    GatewayJoined,
    Message,
    Topic,
)
from actors.common.ray_compat import name_of, prepare_replica
from actors.common.replica import own_address
from actors.config.settings import TargetSettings, Timeouts
from actors.links.link import Endpoint, Link
from scheduler.admission.core import Admission
from scheduler.admission.fleet.lag import Lag
from scheduler.admission.queue.bounds import QueueLimits
from scheduler.admission.queue.quotas import Quotas
from scheduler.admission.rollout import may_take_over
from scheduler.admission.room import GivingWay
from scheduler.targets import ServiceClass, Targets
from scheduler.tuning import TUNING

# Gateways and workers have found a new admission actor within this time.
GATHER_S = 3.0
SERVE_POLL_S = 1.0


class AdmissionActor:
    """Holds each model that anyone has joined. It stores nothing that they cannot tell it again."""

    async def __init__(  # type: ignore[misc]
        self,
        limits: QueueLimits,
        timeouts: Timeouts,
        classes: dict[str, ServiceClass] | None = None,
    ) -> None:
        """`classes` stand until gateways give newer ones, or the `user_config` gives any."""
        prepare_replica()
        self._classes, self._given = classes or {}, TargetSettings()
        self._serve = ServeWatch()
        self._gathered = asyncio.Event()
        self._giving_way: Collection[str] = ()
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
        self._background.start("watch on Serve", self._follow_serve())

    async def check_health(self) -> None:
        self._background.check()

    async def reconfigure(self, user_config: dict[str, Any]) -> None:
        """Serve calls this at start-up, and again whenever the latency targets change."""
        self._given = TargetSettings.model_validate(user_config)
        self._retarget()
        self._announce()

    async def served_better(self, weights: Mapping[str, str | None], is_named: bool) -> list[str]:
        """Of a new gateway's models, with their weights, those that it must leave to the old.

        A model that is not named in `models` replaces whichever came before it.
        """
        await self._gathered.wait()
        left = []
        for name, own in weights.items():
            rivals = [m for n, m in self._models.items() if n == name or not is_named]
            gateways = {each for model in rivals for each in model.gateway_weights}
            for kind in zip(*(model.members() for model in rivals), strict=True):
                if not may_take_over(own, gateways, [m for part in kind for m in part.values()]):
                    left.append(name)
                    break
        return left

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
            if isinstance(message, Configured):
                self._retarget()
            self._announce()
        if address in model.unreleased and self._gathered.is_set():
            model.release([address], gateways_changing=True)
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
                self._retarget()
                self._announce()

    async def answer(self, topic: Topic) -> bytes:
        view = await self._serve.latest()
        if topic == "groups":
            return msgspec.json.encode(list(view.groups))
        models = list(self._models.values())
        cluster = status.describe(models, self._targets, view, os.getpid())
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

    def _retarget(self) -> None:
        if latest := next(filter(None, (model.latest for model in self._models.values())), None):
            self._classes = latest.classes
        self._targets = self._given.targets
        if "classes" not in self._given.model_fields_set:
            self._targets = replace(self._targets, classes=self._classes)
        for model in self._models.values():
            model.retarget(self._targets)

    def _announce(self) -> None:
        everyone = list(dict.fromkeys(address for _, address in self._members.values()))
        told = [each for model in self._models.values() for each in model.configured.values()]
        names = {name for configured in told for name in configured.names}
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
                model.renew_grants(self._giving_way)

    async def _follow_serve(self) -> None:
        """Serve is asked only while a worker awaits its release, or a group may have to sleep."""
        await asyncio.sleep(GATHER_S)
        self._gathered.set()
        giving_way = GivingWay()
        while True:
            models = self._models.values()
            unreleased = {worker for model in models for worker in model.unreleased}
            if unreleased or any(m.latest and m.latest.own.may_sleep for m in models):
                view = await self._serve.fresh()
                for model in models:
                    model.release(unreleased, view.gateways_changing)
                idle_ms = {name: ms for m in models for name, ms in m.idle_since_ms.items()}
                self._giving_way = giving_way.choose(view.groups, view.nodes, idle_ms, now_ms())
            await asyncio.sleep(SERVE_POLL_S)
