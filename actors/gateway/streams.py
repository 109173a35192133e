"""Connects `scheduler.gateway.failover` to the world: messages in, its decisions out."""

import asyncio
import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ray.serve.handle import DeploymentHandle

from actors.background import Background
from actors.gateway.caller import CALLER, ApiError, Caller
from actors.gateway.outcomes import Outcomes
from actors.gateway.peers import Peers
from actors.links.admission_link import AdmissionLink
from actors.links.link import Endpoint, Link
from actors.messages import (
    Abort,
    Began,
    Cancel,
    Cleared,
    CutOff,
    GatewayJoined,
    Jittered,
    Leaving,
    Message,
    Output,
    Placed,
    Refused,
    Roster,
    Run,
    Submit,
)
from actors.replica import node_address, now_ms
from scheduler.gateway import streams as decisions
from scheduler.gateway.failover import Failover
from scheduler.gateway.jitter import JitterMeter
from scheduler.gateway.streams import Failure, Loss, Stream
from scheduler.messages import Reason, Refusal, Ticket
from scheduler.targets import Pace
from scheduler.tuning import TUNING

if TYPE_CHECKING:
    from actors.engine.frontend.client import Generation

REFUSAL_STATUS = {Reason.TOO_LARGE: 400, Reason.NO_REPLICA: 503}


@dataclass(frozen=True, slots=True)
class OpenRequest:
    """What the gateway keeps for each stream, beside what `Failover` does."""

    encoded: bytes
    caller: Caller
    pace: Pace


class Streams:
    """Every open stream of one gateway, and the links that they travel on."""

    def __init__(
        self,
        endpoint: Endpoint,
        admission: DeploymentHandle,
        background: Background,
        model: str,
        outcomes: Outcomes,
        fail: Callable[[str, ApiError], None],
        failover_s: float,
    ) -> None:
        """`fail` ends the HTTP response of the generation with a given id."""
        self._address = endpoint.address
        self._outcomes = outcomes
        self._fail = fail
        self._failover: Failover[OpenRequest] = Failover(uuid.uuid4().hex[:8], failover_s * 1000)
        self._jitter = JitterMeter()
        self.peers = Peers(endpoint, model, self._worker_answered)
        self.admission = AdmissionLink(endpoint, admission, self._join)
        outcomes.open_streams.set_function(lambda: len(self._failover))
        background.start("link to admission", self.admission.run())
        background.start("failover timer", self._tick())

    @property
    def can_serve(self) -> bool:
        return bool(self._failover.reachable)

    # From vLLM's API server

    def start(self, generation: "Generation") -> None:
        caller, priority, now = CALLER.get(), generation.priority, now_ms()
        if caller.best_priority is not None:
            priority = max(priority, caller.best_priority)
        ticket = Ticket(
            id=generation.id,
            gateway=self._address,
            prompt_tokens=generation.prompt_tokens,
            max_tokens=generation.max_tokens,
            priority=priority,
            tenant=caller.tenant,
            prefix_keys=generation.prefix_keys,
            encoder_tokens=generation.encoder_tokens,
            model=self.peers.model,
        )
        self._failover.open(ticket, OpenRequest(generation.request, caller, Pace(now)), now)
        self._act()

    def stop(self, generation_id: str, *, cancelled: bool) -> None:
        if stream := self._failover.close(generation_id):
            outcome = "cancelled" if cancelled else stream.request.pace.verdict
            self._outcomes.requests.labels(outcome).inc()
            self._act()

    def advance(
        self, run_id: str, tokens: list[int], finished: bool, error: ApiError | None, now_ms: float
    ) -> str | None:
        stream = self._failover.output(run_id, tokens, finished)
        if stream is None:
            return None
        request = stream.request
        if tokens:
            self._outcomes.token(request.pace, now_ms)
        if finished:
            request.caller.error = request.caller.error or error
            self._outcomes.requests.labels(request.pace.verdict if tokens else "failed").inc()
        return stream.ticket.id

    # From the links

    def receive(self, link: Link, message: Message) -> None:
        """An `Output` comes here after its tokens have been through `advance`."""
        failover, now = self._failover, now_ms()
        match message:
            case Output(sent_ms=sent_ms):
                self._jitter.observe(link.peer, sent_ms, now)
            case Began(id=run_id):
                failover.began(run_id)
            case Placed(placement):
                failover.placed(placement, now)
            case Refused(refusal):
                failover.refused(refusal)
            case Leaving(crashed):
                self._worker_lost(link, Loss.CRASHED if crashed else Loss.STOPPED)
            case Roster():
                self.peers.update(message)
                failover.roster(self.peers.workers)
        self._act()

    def lost(self, link: Link) -> None:
        if link is self.admission.link:
            self._failover.admission_lost()
        elif self.peers.forget(link):
            self._jitter.forget(link.peer)
            self._worker_lost(link, Loss.SILENT)
            self._act()

    def _worker_lost(self, link: Link, loss: Loss) -> None:
        self._outcomes.failovers.inc(self._failover.worker_lost(link.peer, loss, now_ms()))

    def _worker_answered(self, link: Link) -> None:
        self._failover.worker_answered(link.peer)
        self._act()

    def _join(self) -> None:
        self.admission.send(GatewayJoined(self._address, os.getpid(), node_address()))
        self._failover.admission_joined(now_ms())
        self._act()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TUNING.gateway_tick_ms / 1000)
            self.peers.connect()
            self._failover.tick(now_ms())
            self._act()
            if (peak_ms := self._jitter.take_peak_ms(now_ms())) is not None:
                self.admission.send(Jittered(peak_ms))

    # To the links, and to clients

    def _act(self) -> None:
        for decision in self._failover.take_decisions():
            match decision:
                case decisions.SubmitTicket(ticket):
                    self.admission.send(Submit(ticket))
                case decisions.StartRun():
                    self._run(decision)
                case decisions.CancelTicket(run_id):
                    self.admission.send(Cancel(run_id))
                case decisions.ReportCutOff(workers):
                    self.admission.send(CutOff(workers))
                case decisions.AbortRun(worker, run_id):
                    self.peers.link(worker).send(Abort(run_id))
                case decisions.ClearRun(worker, run_id):
                    self.peers.link(worker).send(Cleared(run_id))
                case decisions.EndInError(stream, cause):
                    self._end_in_error(stream, cause)

    def _run(self, start: decisions.StartRun[OpenRequest]) -> None:
        ticket, request, placement = start.stream.ticket, start.stream.request, start.placement
        pace, now = request.pace, now_ms()
        if placement is not None:
            pace.gap_ms = placement.gap_ms
            if pace.due_ms is None:
                pace.due_ms = now + placement.due_in_ms + placement.margin_ms
        if not start.stream.moved:
            self._outcomes.queue_wait.observe((now - pace.arrived_ms) / 1000)
        request.caller.admitted = True
        run = Run(
            id=start.run_id,
            request=request.encoded,
            priority=ticket.priority,
            prefix_keys=ticket.prefix_keys,
            delivered=start.delivered,
            placement=placement,
            suspect=start.suspect,
        )
        self.peers.link(start.worker).send(run)

    def _end_in_error(self, stream: Stream[OpenRequest], cause: Failure | Refusal) -> None:
        if isinstance(cause, Refusal):
            status = REFUSAL_STATUS.get(cause.reason, 429)
            error = ApiError(status, cause.message, retry_after_s=cause.retry_after_s)
            self._outcomes.refusals.labels(cause.reason.value).inc()
        else:
            status = 500 if cause is Failure.HARMFUL else 503
            error = ApiError(status, cause.value.format(deaths=stream.deaths))
        self._outcomes.requests.labels("refused" if isinstance(cause, Refusal) else "failed").inc()
        stream.request.caller.error = stream.request.caller.error or error
        self._fail(stream.ticket.id, error)
