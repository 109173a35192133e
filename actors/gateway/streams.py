"""Sees each stream through: a ticket, a worker, and another worker if that one goes."""

import itertools
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from actors.engine.frontend.client import Generation
from actors.gateway.caller import CALLER, ApiError, Caller
from actors.gateway.outcomes import Outcome, Outcomes
from actors.gateway.peers import Peers
from actors.links.link import Link
from actors.messages import Abort, Cancel, Placed, Run, Submit
from actors.replica import AdmissionLink, now_ms
from scheduler.messages import Placement, Reason, Refusal, Ticket
from scheduler.targets import Pace

# A request may be what kills its workers. After this many die under it with no token between, it
# is given up; the last try is made alone, once the fleet has recovered.
MAX_TRIES = 3
# With no admission actor, a gateway itself sends each worker this many prompts at a time.
UNADMITTED_PROMPTS = 2

REFUSAL_STATUS = {Reason.TOO_LARGE: 400, Reason.NO_REPLICA: 503}


@dataclass(slots=True, eq=False)
class Stream:
    job: Generation
    caller: Caller
    pace: Pace
    run_id: str = ""
    """New for each try, so that nothing left over from an earlier one is taken for it."""
    link: Link | None = None
    delivered: list[int] = field(default_factory=list)
    advanced: bool = False
    """Whether the current try has given a token."""
    deaths: int = 0
    homeless_ms: float | None = None
    """Since when it has been looking for a new worker."""

    @property
    def priority(self) -> int:
        best = self.caller.best_priority
        return self.job.priority if best is None else max(self.job.priority, best)


class Streams:
    def __init__(
        self,
        address: str,
        admission: AdmissionLink,
        peers: Peers,
        outcomes: Outcomes,
        fail: Callable[[str, ApiError], None],
        failover_s: float,
    ) -> None:
        self._address = address
        self._admission = admission
        self._peers = peers
        self._outcomes = outcomes
        self._fail_job = fail
        self._failover_ms = failover_s * 1000
        prefix = uuid.uuid4().hex[:8]
        self._run_ids = (f"{prefix}-{number}" for number in itertools.count())
        self._streams: dict[str, Stream] = {}
        self._running: dict[str, Stream] = {}
        self._queued: dict[str, Stream] = {}
        self._homeless: set[Stream] = set()
        self._resting: set[Stream] = set()
        """The homeless that `tick` has yet to queue again."""
        self._on_last_try: Stream | None = None
        self._full_strength = 0
        outcomes.open_streams.set_function(lambda: len(self._streams))

    def start(self, job: Generation) -> None:
        self._streams[job.id] = stream = Stream(job, CALLER.get(), Pace(now_ms()))
        self._queue(stream)

    def stop(self, job_id: str, *, cancelled: bool) -> None:
        if stream := self._streams.get(job_id):
            self._withdraw(stream)
            self._end(stream, "cancelled" if cancelled else stream.pace.verdict)

    def advance(
        self, run_id: str, tokens: list[int], finished: bool, error: ApiError | None, now_ms: float
    ) -> str | None:
        stream = self._running.get(run_id)
        if stream is None:
            return None
        if tokens:
            stream.delivered += tokens
            stream.advanced = True
            self._outcomes.token(stream.pace, now_ms)
        if finished:
            stream.caller.error = stream.caller.error or error
            self._end(stream, stream.pace.verdict if tokens else "failed")
        return stream.job.id

    def placed(self, message: Placed) -> None:
        placement = message.placement
        if stream := self._queued.get(placement.ticket_id):
            stream.pace.gap_ms = message.gap_ms
            if stream.pace.due_ms is None:
                stream.pace.due_ms = now_ms() + placement.due_in_ms + placement.margin_ms
            self._run(stream, self._peers.link(placement.replica_id), placement)

    def refused(self, refusal: Refusal) -> None:
        stream = self._queued.pop(refusal.ticket_id, None)
        if stream is None:
            return
        if stream in self._homeless and refusal.retry_after_s is not None:
            self._resting.add(stream)
            return
        self._outcomes.refusals.labels(refusal.reason.value).inc()
        status = REFUSAL_STATUS.get(refusal.reason, 429)
        error = ApiError(status, refusal.message, retry_after_s=refusal.retry_after_s)
        self._fail(stream, error, "refused")

    def resubmit(self) -> None:
        """A new admission actor knows of no ticket."""
        for stream in self._queued.values():
            self._admission.send(Submit(self._ticket(stream)))

    def move(self, link: Link, *, died: bool) -> None:
        """Finds new workers for the streams of one that has gone."""
        orphans = [stream for stream in self._running.values() if stream.link is link]
        if orphans and died and not self._resting:
            self._full_strength = len(self._peers.workers.keys() | {link.peer})
        for stream in orphans:
            del self._running[stream.run_id]
            stream.link = None
            if stream.advanced or stream.homeless_ms is None:
                stream.deaths, stream.homeless_ms = 0, now_ms()
            stream.deaths += died
            self._homeless.add(stream)
            self._outcomes.failovers.inc(link.established)
            if stream.deaths >= MAX_TRIES:
                message = f"{MAX_TRIES} workers died while running this request. It was given up."
                self._fail(stream, ApiError(500, message), "failed")
            elif stream.deaths == MAX_TRIES - 1 or not link.established:
                self._resting.add(stream)
            else:
                self._queue(stream)

    def tick(self) -> None:
        now = now_ms()
        for stream in list(self._homeless):
            assert stream.homeless_ms is not None
            if now - stream.homeless_ms > self._failover_ms:
                self._give_up(stream, "Its worker was lost, and no other came in time.")
            elif stream in self._resting and self._may_retry(stream, now - stream.homeless_ms):
                self._resting.remove(stream)
                self._queue(stream)
        if self._admission.link is None:
            self._place_unadmitted()
            for stream in list(self._queued.values()):
                if now - (stream.homeless_ms or stream.pace.arrived_ms) > self._failover_ms:
                    self._give_up(stream, "The admission actor is down, and no replica had room.")

    def _may_retry(self, stream: Stream, waited_ms: float) -> bool:
        if stream.deaths < MAX_TRIES - 1:
            return True
        other = self._on_last_try
        if other is not None and other is not stream and not other.advanced:
            return False
        recovered = len(self._peers.reachable()) >= self._full_strength
        if recovered or waited_ms > self._failover_ms / 2:
            self._on_last_try = stream
            return True
        return False

    def _queue(self, stream: Stream) -> None:
        stream.run_id, stream.advanced = next(self._run_ids), False
        self._queued[stream.run_id] = stream
        self._admission.send(Submit(self._ticket(stream)))

    def _ticket(self, stream: Stream) -> Ticket:
        job, delivered = stream.job, len(stream.delivered)
        return Ticket(
            id=stream.run_id,
            gateway=self._address,
            prompt_tokens=job.prompt_tokens + delivered,
            max_tokens=job.max_tokens - delivered,
            priority=stream.priority,
            tenant=stream.caller.tenant,
            waited_ms=now_ms() - (stream.homeless_ms or stream.pace.arrived_ms),
            prefix_keys=job.prefix_keys,
            encoder_tokens=job.encoder_tokens,
            model=self._peers.model,
            resumed=stream.homeless_ms is not None,
        )

    def _run(self, stream: Stream, link: Link, placement: Placement | None) -> None:
        job = stream.job
        self._running[stream.run_id] = self._queued.pop(stream.run_id)
        self._homeless.discard(stream)
        if stream.homeless_ms is None:
            self._outcomes.queue_wait.observe((now_ms() - stream.pace.arrived_ms) / 1000)
        stream.link, stream.caller.admitted = link, True
        delivered = tuple(stream.delivered)
        link.send(
            Run(stream.run_id, job.request, stream.priority, job.prefix_keys, delivered, placement)
        )

    def _place_unadmitted(self) -> None:
        load = Counter(stream.link for stream in self._running.values())
        prompts = Counter(stream.link for stream in self._running.values() if not stream.advanced)
        for stream in sorted(self._queued.values(), key=lambda stream: stream.priority):
            links = [link for link in self._peers.reachable() if prompts[link] < UNADMITTED_PROMPTS]
            if not links:
                return
            link = min(links, key=load.__getitem__)
            load[link] += 1
            prompts[link] += 1
            self._run(stream, link, None)

    def _withdraw(self, stream: Stream) -> None:
        if stream.link is not None:
            stream.link.send(Abort(stream.run_id))
        elif stream.run_id in self._queued:
            self._admission.send(Cancel(stream.run_id))

    def _give_up(self, stream: Stream, why: str) -> None:
        self._withdraw(stream)
        self._fail(stream, ApiError(503, f"The request cannot go on. {why}"), "failed")

    def _fail(self, stream: Stream, error: ApiError, outcome: Outcome) -> None:
        stream.caller.error = stream.caller.error or error
        self._end(stream, outcome)
        self._fail_job(stream.job.id, error)

    def _end(self, stream: Stream, outcome: Outcome) -> None:
        del self._streams[stream.job.id]
        self._running.pop(stream.run_id, None)
        self._queued.pop(stream.run_id, None)
        self._resting.discard(stream)
        self._homeless.discard(stream)
        if stream is self._on_last_try:
            self._on_last_try = None
        self._outcomes.requests.labels(outcome).inc()
