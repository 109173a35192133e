"""Sees each stream through to its end, on as many workers as that takes.

The rules:

1. A stream that loses its worker queues again at once, ahead of new requests, with the tokens that
   its client already has. It ends in an error only after `failover_ms` without a place.
2. A worker's death counts against a request only if that worker had begun it. A token clears the
   count.
3. A request with too many deaths against it is a suspect. A worker runs one suspect at a time, so
   if that worker dies too, the request is given up and no bystander with it.
4. A suspect that has crashed engines and never given a token does not get the fleet's last replica,
   until half of `failover_ms` has passed.
5. Admission is told which workers this gateway cannot reach, and places its streams on others.
6. While admission is down, the gateway places streams itself, and holds each key to its quota by
   what it has seen spent. It tells that to the next admission actor.
7. A request is accepted whole or not at all. Its first stream asks alone, and pays for all its
   prompts. Once that is placed the others follow, `queued_siblings` at a time, and admission does
   not turn them away.
8. A best-effort stream waits for as long as it takes, whatever for.
9. A stream is too long only if no configured group holds it. Otherwise it waits for that group.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Generic, TypeVar

from scheduler.admission.queue import refusals
from scheduler.admission.queue.quotas import Quotas
from scheduler.gateway import fallback
from scheduler.gateway.groups import Groups, Worker
from scheduler.gateway.streams import (
    AbortRun,
    CancelTicket,
    ClearRun,
    Decision,
    EndInError,
    Failure,
    Loss,
    Pay,
    ReportCutOff,
    ReportDebts,
    Siblings,
    StartRun,
    State,
    Stream,
    SubmitTicket,
)
from scheduler.messages import Placement, Refusal, Ticket
from scheduler.tuning import TUNING

T = TypeVar("T")


class Failover(Generic[T]):
    """Holds one gateway's open streams, and which workers it can reach.

    Call a method for each event, and `tick` a few times a second. Then carry out, in order, what
    `take_decisions` gives. It relies on each link delivering in order until it closes.
    """

    def __init__(self, run_prefix: str, failover_ms: float, groups: Groups | None = None) -> None:
        """`run_prefix` must differ from that of every other gateway, past or present."""
        self.groups = groups or Groups()
        self.quotas = Quotas()
        """What each key has spent through this gateway."""
        self._failover_ms = failover_ms
        self._run_ids = (f"{run_prefix}-{number}" for number in itertools.count())
        self._streams: dict[str, Stream[T]] = {}
        self._tries: dict[str, Stream[T]] = {}
        self._unplaced_movers: dict[Stream[T], None] = {}
        """An index of the streams that have moved and are QUEUED or RESTING, oldest first."""
        self._thinned: set[Siblings] = set()
        """Requests that have streams BEHIND, and lost a queued one other than by its placement."""
        self._serving: Mapping[str, Worker] = {}
        self._answering: set[str] = set()
        self._cut_off: set[str] = set()
        self._has_admission = False
        self._decisions: list[Decision[T]] = []

    def __len__(self) -> int:
        return len(self._streams)

    def __iter__(self) -> Iterator[Stream[T]]:
        return iter(self._streams.values())

    @property
    def reachable(self) -> list[str]:
        """The workers that take new requests, and answer this gateway."""
        return sorted(self._answering.intersection(self._serving))

    def running(self, run_id: str) -> Stream[T] | None:
        """The stream whose current try this is."""
        return self._tries.get(run_id)

    def groups_to_wake(self) -> set[str]:
        return self.groups.to_wake(stream.length for stream in self if stream.worker is None)

    def take_decisions(self) -> list[Decision[T]]:
        decisions, self._decisions = self._decisions, []
        return decisions

    # From clients

    def open(
        self, ticket: Ticket, request: T, now_ms: float, siblings: Siblings | None = None
    ) -> None:
        """The streams of one request are opened with the same `siblings`."""
        siblings = siblings or Siblings()
        stream = Stream(ticket, request, now_ms - ticket.waited_ms, siblings)
        self._streams[ticket.id] = stream
        siblings.behind[stream] = None
        self._move_up(siblings, now_ms)

    def close(self, stream_id: str) -> Stream[T] | None:
        """Ends a stream that is wanted no more. Returns it, unless it had already ended."""
        if stream := self._streams.get(stream_id):
            self._withdraw(stream)
        return stream

    # From admission

    def admission_joined(self, now_ms: float) -> None:
        """A new admission actor, or the same one over a new link, knows nothing of this gateway."""
        self._has_admission = True
        self._report_cut_off()
        if debts := self.quotas.debts(now_ms):
            self._decisions.append(ReportDebts(debts))
        for stream in self._in(State.QUEUED):
            self._submit(stream, now_ms)

    def admission_lost(self) -> None:
        self._has_admission = False

    def roster(self, serving: Mapping[str, Worker]) -> None:
        self._serving, longest = serving, self.groups.longest
        self.groups.follow(serving.values())
        self._set_cut_off(self._cut_off)
        if self.groups.longest < longest:
            for stream in self._in(State.QUEUED):
                if stream.length >= self.groups.longest:
                    self._give_up(stream, self._too_large(stream))

    def placed(self, placement: Placement, now_ms: float) -> None:
        stream = self._tries.get(placement.ticket_id)
        if stream is None or stream.state is not State.QUEUED:
            return
        if placement.replica_id in self._cut_off:
            # Admission decided this before it heard that the worker is out of reach.
            self._decisions.append(CancelTicket(stream.run_id))
            self._queue(stream, now_ms)
        else:
            self._start(stream, placement.replica_id, placement, now_ms)

    def refused(self, refusal: Refusal) -> None:
        stream = self._tries.get(refusal.ticket_id)
        if stream is None or stream.state is not State.QUEUED:
            return
        if stream.moved and refusal.retry_after_s is not None:
            stream.state = State.RESTING
        else:
            self._end(stream)
            self._fail(stream, refusal)

    # From workers

    def worker_answered(self, worker: str) -> None:
        """A new link to this worker has carried messages both ways."""
        self._answering.add(worker)
        self._set_cut_off(self._cut_off - {worker})

    def began(self, run_id: str) -> None:
        if (stream := self._tries.get(run_id)) and stream.state is State.SENT:
            stream.state = State.BEGUN

    def output(self, run_id: str, tokens: Sequence[int], finished: bool) -> Stream[T] | None:
        """Returns the stream whose client gets these tokens, or None if they are to be dropped."""
        stream = self._tries.get(run_id)
        if stream is None or stream.worker is None:
            return None
        if stream.state is not State.STREAMING and (tokens or finished):
            if stream.suspect:
                self._decisions.append(ClearRun(stream.worker, run_id))
            stream.state, stream.deaths, stream.crashes = State.STREAMING, 0, 0
        stream.delivered += tokens
        if finished:
            self._end(stream)
        return stream

    def can_grow(self, stream: Stream[T], tokens: int) -> bool:
        """Whether its `max_tokens` and some group's length leave room after this many more."""
        wanted = len(stream.delivered) + tokens < stream.ticket.max_tokens
        return wanted and stream.length + tokens < self.groups.longest

    def outgrown(self, stream: Stream[T], now_ms: float) -> None:
        """Its worker has ended it at that worker's context length, and another's is longer."""
        self._move(stream, Loss.STOPPED, len(self._serving), now_ms)

    def worker_lost(self, worker: str, loss: Loss, now_ms: float) -> int:
        """Moves a worker's streams, and returns how many of them it had begun."""
        fleet_size = len({worker, *self._serving})
        self._answering.discard(worker)
        self._set_cut_off(self._cut_off | {worker})
        orphans = [stream for stream in self if stream.worker == worker]
        begun = sum(stream.state is not State.SENT for stream in orphans)
        for stream in orphans:
            self._move(stream, loss, fleet_size, now_ms)
        return begun

    # From the clock

    def tick(self, now_ms: float) -> None:
        while self._thinned:
            self._move_up(self._thinned.pop(), now_ms)
        for stream in list(self._unplaced_movers):
            if self._out_of_time(stream, now_ms):
                self._give_up(stream, Failure.NO_WORKER)
            elif stream.state is State.RESTING and not self._awaits_a_spare(stream, now_ms):
                self._queue(stream, now_ms)
        if not self._has_admission:
            self._place_without_admission(now_ms)
            for stream in self._in(State.QUEUED):
                under_way = stream.siblings.accepted and bool(self.reachable)
                if self._out_of_time(stream, now_ms) and not under_way:
                    self._give_up(stream, Failure.NO_ADMISSION)

    def _out_of_time(self, stream: Stream[T], now_ms: float) -> bool:
        waited_ms = now_ms - stream.waiting_since_ms
        return waited_ms > self._failover_ms and not stream.ticket.best_effort

    def _move_up(self, siblings: Siblings, now_ms: float) -> None:
        """Rule 7."""
        if siblings.ended_by is not None:
            self._fail_those_behind(siblings, siblings.ended_by)
        most = TUNING.queued_siblings if siblings.accepted else 1
        while siblings.behind and len(siblings.queued) < most:
            stream, _ = siblings.behind.popitem(last=False)
            siblings.queued.add(stream)
            self._queue(stream, now_ms)

    def _move(self, stream: Stream[T], loss: Loss, fleet_size: int, now_ms: float) -> None:
        if stream.state is State.STREAMING or not stream.moved:
            stream.waiting_since_ms = now_ms
        stream.worker, stream.moved = None, True
        if stream.state is not State.SENT and loss is not Loss.STOPPED:
            was_last_try = stream.suspect
            if not stream.deaths:
                stream.fleet_size = fleet_size
            stream.deaths += 1
            stream.crashes += loss is Loss.CRASHED
            if was_last_try:
                self._give_up(stream, Failure.HARMFUL)
                return
        self._unplaced_movers[stream] = None
        if self._awaits_a_spare(stream, now_ms):
            stream.state = State.RESTING
        else:
            self._queue(stream, now_ms)

    def _awaits_a_spare(self, stream: Stream[T], now_ms: float) -> bool:
        """Rule 4. In a fleet of one there is never a spare to wait for."""
        likely_harmful = stream.crashes >= TUNING.crashes_to_suspect and not stream.delivered
        has_time = now_ms - stream.waiting_since_ms < self._failover_ms / 2
        return likely_harmful and has_time and len(self.reachable) < min(stream.fleet_size, 2)

    def _place_without_admission(self, now_ms: float) -> None:
        lengths = {worker: self._serving[worker].length for worker in self.reachable}
        for stream, worker in fallback.placements(self, lengths):
            unpaid = not stream.siblings.accepted
            if unpaid and (refusal := self.quotas.check(stream.ticket, now_ms)):
                self._give_up(stream, refusal)
            else:
                self._start(stream, worker, None, now_ms)

    def _in(self, state: State) -> list[Stream[T]]:
        return [stream for stream in self if stream.state is state]

    def _queue(self, stream: Stream[T], now_ms: float) -> None:
        self._tries.pop(stream.run_id, None)
        stream.state, stream.run_id = State.QUEUED, next(self._run_ids)
        self._tries[stream.run_id] = stream
        if stream.length < self.groups.longest:
            self._submit(stream, now_ms)
        else:
            self._give_up(stream, self._too_large(stream))

    def _too_large(self, stream: Stream[T]) -> Failure | Refusal:
        if stream.delivered:
            return Failure.OUTGROWN
        return refusals.too_large(stream.ticket, self.groups.longest)

    def _submit(self, stream: Stream[T], now_ms: float) -> None:
        ticket = replace(
            stream.ticket,
            id=stream.run_id,
            prompt_tokens=stream.length,
            max_tokens=stream.ticket.max_tokens - len(stream.delivered),
            waited_ms=now_ms - stream.waiting_since_ms,
            resumed=stream.moved,
            speech=None if stream.moved else stream.ticket.speech,
            accepted=stream.siblings.accepted and not stream.moved,
            quota_tokens=0 if stream.siblings.accepted else stream.ticket.quota_tokens,
            fits_fleet=True,
        )
        self._decisions.append(SubmitTicket(ticket))

    def _start(
        self, stream: Stream[T], worker: str, placement: Placement | None, now_ms: float
    ) -> None:
        stream.state, stream.worker = State.SENT, worker
        self._unplaced_movers.pop(stream, None)
        if stream.ticket.quota is not None and not stream.siblings.accepted:
            self.quotas.pay(stream.ticket, now_ms)
            self._decisions.append(Pay(stream.run_id, stream))
        self._decisions.append(
            StartRun(worker, stream.run_id, stream, (*stream.delivered,), stream.suspect, placement)
        )
        stream.siblings.accepted = True
        stream.siblings.queued.discard(stream)
        self._move_up(stream.siblings, now_ms)

    def _give_up(self, stream: Stream[T], cause: Failure | Refusal) -> None:
        self._withdraw(stream)
        self._fail(stream, cause)

    def _fail(self, stream: Stream[T], cause: Failure | Refusal) -> None:
        """A request cannot succeed without this stream, so those that have not asked never will."""
        self._decisions.append(EndInError(stream, cause))
        stream.siblings.ended_by = cause
        self._fail_those_behind(stream.siblings, cause)

    def _fail_those_behind(self, siblings: Siblings, cause: Failure | Refusal) -> None:
        for stream in list(siblings.behind):
            self._end(stream)
            self._decisions.append(EndInError(stream, cause))

    def _withdraw(self, stream: Stream[T]) -> None:
        if stream.worker is not None:
            self._decisions.append(AbortRun(stream.worker, stream.run_id))
        elif stream.state is State.QUEUED:
            self._decisions.append(CancelTicket(stream.run_id))
        self._end(stream)

    def _end(self, stream: Stream[T]) -> None:
        del self._streams[stream.ticket.id]
        self._tries.pop(stream.run_id, None)
        siblings = stream.siblings
        siblings.behind.pop(stream, None)
        if stream in siblings.queued:
            siblings.queued.remove(stream)
            if siblings.behind:
                self._thinned.add(siblings)
        self._unplaced_movers.pop(stream, None)

    def _set_cut_off(self, workers: set[str]) -> None:
        if (serving := workers.intersection(self._serving)) != self._cut_off:
            self._cut_off = serving
            self._report_cut_off()

    def _report_cut_off(self) -> None:
        self._decisions.append(ReportCutOff(sorted(self._cut_off)))
