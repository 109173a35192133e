"""Connects `scheduler.gateway.failover` to the world: messages in, its decisions out."""

import asyncio
import os
import uuid
from collections.abc import Callable, Iterable

import msgspec
from ray.serve.handle import DeploymentHandle

from actors.api.caller import CALLER, Outcome, StreamAccount
from actors.api.errors import ApiError
from actors.api.generations import Generation
from actors.common.background import Background
from actors.common.clock import now_ms
from actors.common.messages import (
    Abort,
    Began,
    Cancel,
    Cleared,
    Counted,
    CutOff,
    Deferred,
    EngineReady,
    GatewayJoined,
    Heard,
    Jittered,
    Leaving,
    Message,
    ModelTerms,
    Output,
    Owed,
    Placed,
    Refused,
    Roster,
    Seated,
    Submit,
)
from actors.common.replica import node_address
from actors.config.deployments import SPEAKERS
from actors.gateway import open_request
from actors.gateway.open_request import OpenRequest
from actors.gateway.outcomes import Outcomes
from actors.gateway.payments import Payer, Payments
from actors.gateway.peers import Peers
from actors.gateway.request_counts import RequestCounts
from actors.gateway.speech import SpeechStreams
from actors.links.admission_link import AdmissionLink
from actors.links.link import Endpoint, Link
from scheduler.gateway import streams as decisions
from scheduler.gateway.failover import Failover
from scheduler.gateway.groups import Group, Groups, Worker
from scheduler.gateway.jitter import JitterMeter
from scheduler.gateway.streams import Failure, Loss, Stream
from scheduler.messages import Refusal
from scheduler.targets import Pace
from scheduler.tuning import TUNING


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
        groups: Iterable[Group] = (),
    ) -> None:
        """`model` is a fingerprint. `fail` ends the HTTP response of a generation, by its id."""
        self._terms = terms or ModelTerms()
        self._pooling = pooling
        self._address = endpoint.address
        self._outcomes = outcomes
        self._fail = fail
        self._failover: Failover[OpenRequest] = Failover(
            uuid.uuid4().hex[:8], failover_s * 1000, Groups(groups, pooling=pooling)
        )
        self._jitter = JitterMeter()
        self.peers = Peers(endpoint, model, self._worker_answered)
        self.admission = AdmissionLink(endpoint, admission, self._join)
        self._payments = Payments(self.admission, self._failover.quotas)
        self.request_counts = RequestCounts(self.admission, self._failover.quotas)
        self.groups = self._failover.groups
        self.speech = SpeechStreams(endpoint, self.admission, outcomes, self._silence, failover_s)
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

    @property
    def engines(self) -> list[EngineReady]:
        """The serving workers' engines, each with the length that the fleet as a whole takes."""
        longest = self._failover.groups.longest - self._pooling
        engines = [worker.engine for worker in self.peers.workers.values()]
        return [msgspec.structs.replace(engine, max_model_len=longest) for engine in engines]

    def groups_to_wake(self) -> set[str]:
        return self._failover.groups_to_wake() | (
            {SPEAKERS} if self.speech.lacks_speakers else set()
        )

    def owns(self, link: Link) -> bool:
        return link is self.admission.link or self.peers.has(link) or self.speech.owns(link)

    @property
    def waiting(self) -> int:
        """The streams with a latency target that no worker has."""
        return sum(not (s.worker or s.ticket.best_effort) for s in self._failover)

    # From vLLM's API server

    def start(self, generation: Generation) -> None:
        caller, now = CALLER.get(), now_ms()
        caller.first_prompt_id = caller.first_prompt_id or generation.prompt_id
        caller.bill.settle = self._payments.settle
        account = StreamAccount(Pace(now - caller.unread_ms), generation.billed_tokens)
        caller.streams.append(account)
        siblings = open_request.join_siblings(generation, caller)
        speech = self.speech.open(generation, caller, self.peers.model)
        ticket = open_request.ticket_for(
            generation, caller, self._address, self.peers.model, speech.ticket if speech else None
        )
        payer = Payer(caller.tenant, caller.weight, caller.best_effort, caller.quota)
        latencies = None if caller.best_effort else self._outcomes.latencies(caller.service_class)
        request = OpenRequest(
            generation.request, generation.seed, caller, account, payer, latencies, speech
        )
        self._failover.open(ticket, request, now, siblings)
        self._act()

    def stop(self, generation_id: str, *, cancelled: bool) -> None:
        if stream := self._failover.close(generation_id):
            if stream.request.speech and not cancelled:
                self.speech.words(stream.request.speech, [], last=True)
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
        if request.speech:
            self.speech.words(request.speech, tokens, finished)
        if tokens:
            request.account.output_tokens += len(tokens)
            self._payments.output[request.payer] += len(tokens)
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
        stream = self._failover.running(run_id)
        if stream is None or not self._failover.can_grow(stream, len(tokens)):
            return None
        if generation_id := self.advance(run_id, tokens, False, None, now_ms):
            self._failover.outgrown(stream, now_ms)
        return generation_id

    def _ended(self, request: OpenRequest, outcome: Outcome | None) -> None:
        """With no `outcome`, the stream was served to its end."""
        caller, account = request.caller, request.account
        account.outcome = outcome or ("done" if caller.best_effort else account.pace.verdict)
        self._outcomes.requests.labels(account.outcome, caller.service_class).inc()
        self._payments.settle(caller)

    # From the links

    def receive(self, link: Link, message: Message) -> None:
        """An `Output` comes here after its tokens have been through `advance`."""
        failover, now = self._failover, now_ms()
        match message:
            case _ if self.speech.owns(link):
                self.speech.receive(link, message)
            case Output(sent_ms=sent_ms, rank=rank):
                self._jitter.observe(link.peer, sent_ms, now, rank)
            case Began(id=run_id):
                failover.began(run_id)
            case Heard(run_id):
                if (stream := failover.running(run_id)) and stream.request.speech:
                    self.speech.heard(stream.request.speech, message)
            case Seated(voicing):
                self.speech.seated(voicing)
            case Placed(placement):
                failover.placed(placement, now)
            case Refused(refusal):
                failover.refused(refusal)
            case Counted():
                self.request_counts.answered(message)
            case Deferred(run_id):
                if (stream := failover.running(run_id)) and stream.request.caller.keep_alive:
                    stream.request.caller.keep_alive()
            case Leaving(crashed):
                self._worker_lost(link, Loss.CRASHED if crashed else Loss.STOPPED)
            case Roster(lengths=lengths):
                self.peers.update(message)
                self.speech.has_speakers = message.has_speakers
                serving = {
                    address: Worker(worker.group, worker.engine.max_model_len, lengths[address])
                    for address, worker in self.peers.workers.items()
                }
                failover.roster(serving)
        self._act()

    def lost(self, link: Link) -> None:
        self.speech.lost(link)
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
        self.speech.speeches.admission_joined()
        self._act()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TUNING.gateway_tick_ms / 1000)
            self.peers.connect()
            self._payments.report_output()
            self._failover.tick(now_ms())
            self.speech.tick()
            self._act()
            if (peak_ms := self._jitter.take_peak_ms(now_ms())) is not None:
                self.admission.send(Jittered(peak_ms))

    # To the links, and to clients

    def _act(self) -> None:
        for decision in self._failover.take_decisions():
            match decision:
                case decisions.SubmitTicket(ticket):
                    self.admission.send(Submit(ticket))
                case decisions.StartRun(worker, stream=stream):
                    if speech := stream.request.speech:
                        self.speech.speeches.thinker_started(speech, now_ms())
                    open_request.note_start(decision, now_ms())
                    self.peers.link(worker).send(open_request.run_for(decision))
                case decisions.Pay(run_id, stream):
                    tokens = stream.ticket.quota_tokens
                    self._payments.prompts(stream.request.caller, tokens, run_id)
                case decisions.CancelTicket(run_id):
                    self.admission.send(Cancel(run_id))
                case decisions.ReportCutOff(workers):
                    self.admission.send(CutOff(workers))
                case decisions.ReportDebts(debts):
                    self.admission.send(Owed(debts))
                case decisions.AbortRun(worker, run_id):
                    self.peers.link(worker).send(Abort(run_id))
                case decisions.ClearRun(worker, run_id):
                    self.peers.link(worker).send(Cleared(run_id))
                case decisions.EndInError(stream, cause):
                    self._end_in_error(stream, cause)

    def _silence(self, generation_id: str, error: ApiError) -> None:
        if stream := self._failover.close(generation_id):
            self._ended(stream.request, "failed")
            self._fail(generation_id, error)
            self._act()

    def _end_in_error(self, stream: Stream[OpenRequest], cause: Failure | Refusal) -> None:
        caller, error = stream.request.caller, open_request.error_for(cause, stream.deaths)
        if isinstance(cause, Refusal) and caller.error is None:
            caller.quota_left = cause.quota_left
            self._outcomes.refusals.labels(cause.reason.value).inc()
        self._ended(stream.request, "refused" if isinstance(cause, Refusal) else "failed")
        caller.error = caller.error or error
        self._fail(stream.ticket.id, error)
