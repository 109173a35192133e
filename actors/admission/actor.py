"""The admission actor: passes messages to `scheduler.admission`, and its decisions on."""

import asyncio
import dataclasses
import math
import os
import time
from typing import Any

import msgspec

from actors import metrics
from actors.admission import status
from actors.links.link import Endpoint, Link
from actors.messages import (
    SPAN_TOKENS,
    Cancel,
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
    WorkerJoined,
)
from actors.ray_compat import name_of, prepare_replica
from actors.replica import now_ms
from actors.settings import Timeouts
from scheduler.admission.bounds import QueueLimits
from scheduler.admission.core import Admission
from scheduler.messages import Grant, Placement, Refusal, Report
from scheduler.targets import Targets

TICK_S = 0.05
# An asynchronous engine is a step ahead of its device, and messages take time both ways.
LAG_GAPS = 2.0
# Until the gateways have measured it.
FIRST_JITTER_MS = 10.0
# A grant that differs less than this from the one in force is not worth a message.
GRANT_TOLERANCE = 0.1


class AdmissionActor:
    async def __init__(self, limits: QueueLimits, timeouts: Timeouts) -> None:  # type: ignore[misc]
        prepare_replica()
        # The wall clock orders this actor after the one that it replaces, with nothing stored.
        self._core = Admission(Targets(), limits, time.time_ns() // 10**6, SPAN_TOKENS, LAG_GAPS)
        self._core.jitter_ms = FIRST_JITTER_MS
        self._endpoint = Endpoint(self, timeouts.link_s)
        self._links: dict[str, Link] = {}
        self._addresses: dict[Link, str] = {}
        self._workers: dict[str, WorkerJoined] = {}
        self._gateways: dict[str, GatewayJoined] = {}
        self._reports: dict[str, Report] = {}
        self._granted: dict[str, tuple[Grant, float]] = {}
        self._deciding = False
        self._ticker = asyncio.create_task(self._tick())

    async def reconfigure(self, user_config: dict[str, Any]) -> None:
        """Serve calls this at start-up, and again whenever the latency targets change."""
        self._core.retarget(_targets(user_config))

    async def address(self) -> str:
        return self._endpoint.address

    async def __del__(self) -> None:
        if hasattr(self, "_ticker"):
            self._ticker.cancel()
            await self._endpoint.close()

    def receive(self, link: Link, message: Message) -> None:
        match message:
            case Reported(report):
                worker = self._addresses[link]
                last = self._reports.get(worker)
                self._reports[worker] = report
                self._core.report(worker, report, now_ms())
                if last is None or last.draining != report.draining:
                    self._announce()
            case Submit(ticket):
                if refusal := self._core.submit(ticket, now_ms()):
                    link.send(Refused(refusal))
            case Cancel(ticket_id):
                self._core.cancel(ticket_id)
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
            self._deciding = True
            self._endpoint.loop.call_soon(self._decide)

    def lost(self, link: Link) -> None:
        if (address := self._addresses.pop(link, None)) is None:
            return
        del self._links[address]
        if self._gateways.pop(address, None):
            self._core.drop_gateway(address)
        if self._workers.pop(address, None):
            self._core.remove_replica(address)
            self._reports.pop(address, None)
            self._granted.pop(address, None)
        if not self._endpoint.closed:
            self._announce()

    async def answer(self, topic: Topic) -> bytes:
        cluster = status.describe(self._core, self._workers, self._gateways, os.getpid())
        if topic == "status":
            return msgspec.json.encode(cluster)
        return metrics.pack(status.gauges(cluster), admission=name_of(self._endpoint.address))

    def _adopt(self, link: Link, address: str) -> None:
        if stale := self._links.get(address):
            stale.close()
        self._links[address], self._addresses[link] = link, address

    def _announce(self) -> None:
        serving = [self._workers[w] for w, report in self._reports.items() if not report.draining]
        roster = Roster(serving, list(self._links))
        for gateway in self._gateways:
            self._links[gateway].send(roster)

    def _decide(self) -> None:
        self._deciding = False
        for decision in self._core.decide(now_ms()):
            self._links[decision.gateway].send(self._wrap(decision))

    def _wrap(self, decision: Placement | Refusal) -> Message:
        if isinstance(decision, Refusal):
            return Refused(decision)
        step_time = self._reports[decision.replica_id].step_time
        self._granted[decision.replica_id] = decision.grant, self._renewal_ms(decision.replica_id)
        return Placed(decision, self._core.targets.gap_for(step_time))

    def _renewal_ms(self, worker: str) -> float:
        return self._granted[worker][1] if worker in self._granted else -math.inf

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            self._decide()
            self._grant()

    def _grant(self) -> None:
        now = now_ms()
        demands: dict[str, float] | None = None
        for worker in self._reports:
            grant = self._core.grant(worker, now)
            if now < self._renewal_ms(worker) and _alike(grant, self._granted[worker][0]):
                continue
            if demands is None:
                demands = self._core.replicas_wanted(now)
            self._granted[worker] = grant, now + grant.lifetime_ms / 2
            self._links[worker].send(Granted(grant, demands.get(worker, 0.0)))


def _alike(new: Grant, old: Grant) -> bool:
    return (
        not new.wants_snapshot
        and new.targets == old.targets
        and math.isclose(new.tokens, old.tokens, rel_tol=GRANT_TOLERANCE)
        and math.isclose(new.step_ms, old.step_ms, rel_tol=GRANT_TOLERANCE)
    )


def _targets(user_config: dict[str, Any]) -> Targets:
    known = [field.name for field in dataclasses.fields(Targets)]
    for name, value in user_config.items():
        if name not in known:
            raise ValueError(f"Admission's user_config takes {' and '.join(known)}, not {name!r}.")
        if isinstance(value, int | float) and not value > 0:
            raise ValueError(f"Admission's user_config needs {name} above 0, not {value}.")
    return msgspec.convert(user_config, Targets)
