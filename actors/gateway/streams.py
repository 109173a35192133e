"""Connects `scheduler.gateway.failover` to the world: messages in, its decisions out."""

import asyncio
import os
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ray.serve.handle import DeploymentHandle

from actors.background import Background
from actors.clock import now_ms
from actors.gateway.caller import CALLER, Caller, Outcome, StreamAccount
from actors.gateway.errors import ApiError
from actors.gateway.outcomes import Latencies, Outcomes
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
    ModelTerms,
    Output,
    Placed,
    Refused,
    Roster,
    Run,
    Submit,
    Used,
)
from actors.replica import node_address
from scheduler.gateway import streams as decisions
from scheduler.gateway.failover import Failover
from scheduler.gateway.jitter import JitterMeter
from scheduler.gateway.streams import Failure, Loss, Stream
from scheduler.messages import Quota, Reason, Refusal, Ticket, Usage
from scheduler.targets import Pace
from scheduler.tuning import TUNING

if TYPE_CHECKING:
    from actors.engine.frontend.client import Generation

REFUSAL_STATUS = {Reason.TOO_LARGE: 400, Reason.NO_REPLICA: 503}


class Payer(NamedTuple):
    """The fields of a `Usage` that say whose it is."""

    tenant: str
    weight: float
    best_effort: bool
    quota: Quota | None


@dataclass(frozen=True, slots=True)
class OpenRequest:
    """What the gateway keeps for each stream, beside what `Failover` does."""

    encoded: bytes
    seed: int | None
    caller: Caller
    account: StreamAccount
    payer: Payer
    latencies: Latencies | None
    """None for a best-effort stream, whose waits would swamp every percentile."""


class Streams:
    """One model's open streams in a gateway, and the links that they travel on."""

    def __init__(
        self,
        endpoint: Endpoint,
        admission: DeploymentHandle,
        model: str,
        outcomes: Outcomes,
        fail: Callable[[str, ApiError], None],
        failover_s: float,
        terms: ModelTerms | None = None,
        pooling: bool = False,
    ) -> None:
        """`model` is a fingerprint. `fail` ends the HTTP response of a generation, by its id."""
        self._terms = terms or ModelTerms()
        self._pooling = pooling
        self._address = endpoint.address
        self._outcomes = outcomes
        self._fail = fail
        self._failover: Failover[OpenRequest] = Failover(uuid.uuid4().hex[:8], failover_s * 1000)
        self._jitter = JitterMeter()
        self._unreported_output: Counter[Payer] = Counter()
        self.peers = Peers(endpoint, model, self._worker_answered)
        self.admission = AdmissionLink(endpoint, admission, self._join)
        outcomes.open_streams.set_function(lambda: len(self._failover))

    def begin(self, background: Background) -> None:
        background.start("link to admission", self.admission.run())
        background.start("failover timer", self._tick())

    @property
    def can_serve(self) -> bool:
        return bool(self._failover.reachable)

    @property
    def open_streams(self) -> int:
        return len(self._failover)

    def owns(self, link: Link) -> bool:
        return link is self.admission.link or self.peers.has(link)

    @property
    def waiting(self) -> int:
        """The streams with a latency target that no worker has."""
        return sum(not (s.worker or s.ticket.best_effort) for s in self._failover)

    # From vLLM's API server

    def start(self, generation: "Generation") -> None:
        caller, priority, now = CALLER.get(), generation.priority, now_ms()
        if caller.best_priority is not None:
            priority = max(priority, caller.best_priority)
        first_choice = generation.prompt_id not in caller.prompt_ids
        caller.prompt_ids.add(generation.prompt_id)
        account = StreamAccount(Pace(now), generation.prompt_tokens if first_choice else 0)
        caller.streams.append(account)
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
            service_class=caller.service_class,
            best_effort=caller.best_effort,
            weight=caller.weight,
            quota=caller.quota,
            quota_tokens=account.prompt_tokens,
            adapter=generation.adapter,
        )
        payer = Payer(caller.tenant, caller.weight, caller.best_effort, caller.quota)
        latencies = None if caller.best_effort else self._outcomes.latencies(caller.service_class)
        request = OpenRequest(
            generation.request, generation.seed, caller, account, payer, latencies
        )
        self._failover.open(ticket, request, now, caller.siblings)
        self._act()

    def stop(self, generation_id: str, *, cancelled: bool) -> None:
        if stream := self._failover.close(generation_id):
            self._ended(stream.request, "cancelled" if cancelled else None)
            self._act()

    def prefill_began(self, run_id: str, at_ms: float | None, cached_tokens: int) -> float | None:
        if (stream := self._failover.running(run_id)) is None:
            return None
        account = stream.request.account
        account.prefill_began_ms = account.prefill_began_ms or at_ms
        account.cached_tokens = account.cached_tokens or cached_tokens
        return account.pace.arrived_ms

    def advance(
        self, run_id: str, tokens: list[int], finished: bool, error: ApiError | None, now_ms: float
    ) -> str | None:
        stream = self._failover.output(run_id, tokens, finished)
        if stream is None:
            return None
        request = stream.request
        if tokens:
            request.account.output_tokens += len(tokens)
            self._unreported_output[request.payer] += len(tokens)
            if request.latencies is None:
                request.account.pace.token(now_ms)
            else:
                request.latencies.token(request.account.pace, now_ms)
        if finished:
            if pooled := self._pooling and error is None:
                # An embedding or a score is due when a first token would be.
                pace = request.account.pace
                request.latencies.token(pace, now_ms) if request.latencies else pace.token(now_ms)
            request.caller.error = request.caller.error or error
            self._ended(request, None if tokens or pooled else "failed")
        return stream.ticket.id

    def outgrow(self, run_id: str, tokens: list[int], now_ms: float) -> str | None:
        if (stream := self._failover.running(run_id)) is None:
            return None
        ticket, written = stream.ticket, len(stream.delivered) + len(tokens)
        longest = max((w.engine.max_model_len for w in self.peers.workers.values()), default=0)
        if written >= ticket.max_tokens or ticket.prompt_tokens + written >= longest:
            return None
        if generation_id := self.advance(run_id, tokens, False, None, now_ms):
            self._failover.outgrown(stream, now_ms)
        return generation_id

    def _ended(self, request: OpenRequest, outcome: Outcome | None) -> None:
        """With no `outcome`, the stream was served to its end."""
        caller, account = request.caller, request.account
        account.outcome = outcome or ("done" if caller.best_effort else account.pace.verdict)
        self._outcomes.requests.labels(account.outcome, caller.service_class).inc()
        if caller.quota is not None:
            # At once, since the key's next request may go to another gateway.
            self._report_output()

    def _report_output(self) -> None:
        if output := self._unreported_output:
            self.admission.send(Used([Usage(*payer, tokens) for payer, tokens in output.items()]))
            output.clear()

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
        self.admission.send(
            GatewayJoined(self._address, os.getpid(), node_address(), self._terms, self.peers.model)
        )
        self._failover.admission_joined(now_ms())
        self._act()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TUNING.gateway_tick_ms / 1000)
            self.peers.connect()
            self._report_output()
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
        pace, now = request.account.pace, now_ms()
        request.account.worker = start.worker
        request.account.failovers += start.stream.moved
        if placement is not None:
            request.caller.quota_left = placement.quota_left
            pace.gap_ms = placement.gap_ms
            if pace.due_ms is None:
                pace.due_ms = now + placement.due_in_ms + placement.margin_ms
        if request.latencies is not None and not start.stream.moved:
            request.latencies.queue_wait.observe((now - pace.arrived_ms) / 1000)
        request.caller.admitted = True
        run = Run(
            id=start.run_id,
            request=request.encoded,
            priority=ticket.priority,
            prefix_keys=ticket.prefix_keys,
            delivered=start.delivered,
            placement=placement,
            suspect=start.suspect,
            service_class=ticket.service_class,
            best_effort=ticket.best_effort,
            seed=request.seed,
        )
        self.peers.link(start.worker).send(run)

    def _end_in_error(self, stream: Stream[OpenRequest], cause: Failure | Refusal) -> None:
        if isinstance(cause, Refusal):
            status = REFUSAL_STATUS.get(cause.reason, 429)
            error = ApiError(status, cause.message, retry_after_s=cause.retry_after_s)
            if stream.request.caller.error is None:
                stream.request.caller.quota_left = cause.quota_left
                self._outcomes.refusals.labels(cause.reason.value).inc()
        else:
            status = 500 if cause is Failure.HARMFUL else 503
            error = ApiError(status, cause.value.format(deaths=stream.deaths))
        self._ended(stream.request, "refused" if isinstance(cause, Refusal) else "failed")
        stream.request.caller.error = stream.request.caller.error or error
        self._fail(stream.ticket.id, error)
