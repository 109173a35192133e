"""A waiter's life in the queue: it gets a deadline, moves up as it waits, and may be refused."""

import math
from collections.abc import Iterator
from operator import attrgetter

from scheduler.admission.fleet.pools import Fleet, Pool
from scheduler.admission.fleet.sessions import Session
from scheduler.admission.queue import bounds, refusals
from scheduler.admission.queue.bounds import QueueLimits
from scheduler.admission.queue.order import Queue
from scheduler.admission.queue.quotas import Quotas
from scheduler.admission.queue.shares import Lane, Waiter
from scheduler.admission.queue.working_set import WorkingSet
from scheduler.messages import Deferral, Refusal, Ticket


class Waiting:
    """Holds the queue within its limits. A waiter with no replica to go to stays set aside."""

    def __init__(self, fleet: Fleet, limits: QueueLimits, quotas: Quotas) -> None:
        self.queue = Queue()
        self.working_set = WorkingSet(fleet)
        self.quotas = quotas
        self._pushed_out: list[Refusal] = []
        """For the waiters that have made room for another tenant's, and are yet to be told."""
        self._unserved: set[Waiter] = set()
        """The waiters with a latency target that no running replica can take."""
        self._fleet = fleet
        self._limits = limits
        self._next_pass_ms = self._next_move_ms = self._next_seating_ms = -math.inf

    def submit(self, ticket: Ticket, now_ms: float) -> Refusal | Deferral | None:
        if self.queue.get(ticket.id) or ticket.id in self.working_set.line:
            return None
        pool = self._fleet.pools.get(ticket.model)
        if pool and ticket.prompt_tokens >= pool.most_kv_tokens and not ticket.fits_fleet:
            return refusals.too_large(ticket, pool.most_kv_tokens)
        if ticket.speech and (most := self._fleet.speakers.most_prompt_tokens(ticket.speech)):
            return refusals.too_long_to_speak(ticket, most)
        is_new = not (ticket.resumed or ticket.accepted)
        if is_new and (refusal := self.quotas.check(ticket, now_ms)):
            return refusal
        session = self._fleet.sessions.turn_of(ticket, now_ms)
        needs_seat = is_new and not ticket.best_effort
        if needs_seat and session and not self.working_set.lets_in(ticket, session, now_ms):
            return self._wait_for_seat(ticket, session, now_ms)
        if is_new and (refusal := self._make_room(ticket, now_ms)):
            return refusal
        self.quotas.take(ticket, now_ms)
        waiter = self.queue.add(ticket, now_ms - ticket.waited_ms)
        waiter.session = session
        self.line_up(waiter, now_ms)
        return None

    def _make_room(self, ticket: Ticket, now_ms: float) -> Refusal | None:
        shares = self.queue.shares(ticket.best_effort)
        for refusal in bounds.make_room(ticket, shares, self._limits, now_ms):
            if (victim := self.queue.get(refusal.ticket_id)) is None:
                return refusal
            self.withdraw(victim)
            self._pushed_out.append(refusal)
        return None

    def _wait_for_seat(
        self, ticket: Ticket, session: Session, now_ms: float
    ) -> Refusal | Deferral | None:
        """The line has the queue's limits to itself, so that it cannot shut the seated out."""
        seats, limits = self.working_set, self._limits
        too_long = seats.line_tokens + ticket.prompt_tokens > limits.queued_tokens
        if seats.line and (too_long or len(seats.line) >= limits.queued_requests):
            return refusals.no_seat(ticket, now_ms - seats.keep_place(session, now_ms))
        self.quotas.take(ticket, now_ms)
        seats.wait(ticket, session, now_ms)
        return Deferral(ticket.id, ticket.gateway) if ticket.patient else None

    def cancel(self, ticket_id: str) -> bool:
        """Says whether the ticket was still waiting."""
        if waiter := self.queue.get(ticket_id):
            self.withdraw(waiter)
        elif turn := self.working_set.withdraw(ticket_id):
            self.quotas.refund(turn.ticket)
        return bool(waiter or turn)

    def withdraw(self, waiter: Waiter) -> None:
        """Takes out a waiter that was cancelled or refused."""
        self.quotas.refund(waiter.ticket)
        self._unserved.discard(waiter)
        self.queue.remove(waiter)

    def drop_gateway(self, gateway: str) -> None:
        self.quotas.drop_gateway(gateway)
        for ticket in [each.ticket for each in (*self.queue, *self.working_set.line.values())]:
            if ticket.gateway == gateway:
                self.cancel(ticket.id)
        self._pushed_out = [refusal for refusal in self._pushed_out if refusal.gateway != gateway]

    def take_pushed_out(self) -> list[Refusal]:
        pushed_out, self._pushed_out = self._pushed_out, []
        return pushed_out

    def line_up(self, waiter: Waiter, now_ms: float) -> None:
        if pool := self._fleet.pool_for(waiter.ticket):
            self._line_up(waiter, pool)
        else:
            self.queue.set_aside(waiter)
            waiter.unserved_since_ms = min(waiter.unserved_since_ms, now_ms)
            if not waiter.ticket.best_effort:
                self._unserved.add(waiter)

    def servable(self) -> tuple[int, int]:
        """The requests, and their tokens, that more of the running replicas would serve sooner."""
        timely, unserved = self.queue.timely, self._unserved
        if self._fleet.speakers.are_full:
            unserved = unserved | self.queue.spoken
        tokens = sum([waiter.ticket.prompt_tokens for waiter in unserved])
        return len(timely) - len(unserved), timely.tokens - tokens

    def replicas_changed(self) -> None:
        for waiter in self.queue:
            pool = self._fleet.pool_for(waiter.ticket)
            if pool and (waiter.unserved_since_ms < math.inf or waiter.lane != self._lane(waiter)):
                self._line_up(waiter, pool)

    def _line_up(self, waiter: Waiter, pool: Pool) -> None:
        ticket, fleet = waiter.ticket, self._fleet
        waiter.lane, waiter.unserved_since_ms = self._lane(waiter), math.inf
        self._unserved.discard(waiter)
        if ticket.best_effort:
            # It has no deadline. Being due on arrival makes queue and worker take the oldest first.
            waiter.due_ms, waiter.late = waiter.arrived_ms, True
        elif waiter.due_ms == math.inf:
            targets = fleet.targets.of(ticket.service_class)
            cached = fleet.caches.most_cached(ticket) if waiter.is_a_turn else 0
            allowed_ms = targets.first_token_ms(pool.fastest, ticket.prompt_tokens, cached)
            planned_ms = fleet.lag.planned_ms(allowed_ms, targets.gap_for(pool.fastest))
            waiter.due_ms = waiter.arrived_ms + planned_ms
            waiter.margin_ms = allowed_ms - planned_ms - waiter.seat_wait_ms
        self.queue.line_up(waiter)

    def _lane(self, waiter: Waiter) -> Lane:
        ticket = waiter.ticket
        barred, spoken = self._fleet.barred(ticket), ticket.speech is not None
        return Lane(ticket.best_effort, ticket.model, ticket.adapter, barred, spoken)

    def fill_seats(self, now_ms: float) -> list[Refusal]:
        """Queues the turns that get a seat, and refuses those that cannot be kept waiting."""
        if now_ms < self._next_seating_ms:
            return []
        self._next_seating_ms = now_ms + self._fleet.tuning.seat_review_ms
        patience_ms = self._fleet.tuning.patience_gaps * self._fleet.usual_gap_ms
        for turn in self.working_set.review(now_ms):
            # After a long wait it gets a new deadline to plan by, and yields to nobody.
            is_long = (waited_ms := now_ms - turn.arrived_ms) > patience_ms
            waiter = self.queue.add(turn.ticket, now_ms if is_long else turn.arrived_ms)
            waiter.session, waiter.moved_up = turn.session, is_long
            waiter.seat_wait_ms = waited_ms if is_long else 0.0
            self.line_up(waiter, now_ms)
        refused, wait_ms = [], bounds.usual_wait_ms(self._fleet, self._limits)
        for ticket, _, arrived_ms, _ in list(self.working_set.line.values()):
            may_stay = ticket.patient and self._limits.wait_ms is None
            if now_ms - arrived_ms >= wait_ms and not may_stay:
                self.cancel(ticket.id)
                refused.append(refusals.no_seat(ticket, now_ms - arrived_ms))
        return refused

    def pass_time(self, now_ms: float) -> list[Refusal]:
        """Refuses those that have waited their limit, and may move one that is overdue up."""
        timely = self.queue.timely
        if not timely or now_ms < self._next_pass_ms:
            return []
        self._next_pass_ms = now_ms + self._fleet.tuning.pass_ms_per_waiter * len(timely)
        wait_ms = bounds.usual_wait_ms(self._fleet, self._limits)
        refused = [*self._expire(now_ms - wait_ms, now_ms)]
        if now_ms >= self._next_move_ms:
            self._move_up(now_ms - wait_ms / 2, now_ms)
        return refused

    def _expire(self, arrived_by_ms: float, now_ms: float) -> Iterator[Refusal]:
        for waiter in [w for w in self.queue.timely if w.arrived_ms <= arrived_by_ms]:
            ticket, served = waiter.ticket, waiter.unserved_since_ms == math.inf
            # A request that is under way ends only for a lasting lack of any replica.
            since_ms = waiter.unserved_since_ms if ticket.accepted else waiter.arrived_ms
            if now_ms - since_ms >= bounds.wait_limit_ms(waiter, self._fleet, self._limits):
                self.withdraw(waiter)
                refuse = refusals.waited_too_long if served else refusals.no_replica
                if ticket.speech and self._fleet.speakers.are_full:
                    refuse = refusals.no_speaker
                yield refuse(ticket, now_ms - waiter.arrived_ms)

    def _move_up(self, aged_by_ms: float, now_ms: float) -> None:
        """Moves up the oldest overdue waiter of the least served tenant that has one.

        The next follows once this one's work is paid for, which a long queue makes slow.
        """
        fleet, timely, tuning = self._fleet, self.queue.timely, self._fleet.tuning
        overdue_by_ms = now_ms - tuning.patience_gaps * fleet.usual_gap_ms

        def may_rise(waiter: Waiter) -> bool:
            if waiter.arrived_ms <= aged_by_ms:
                return not waiter.aged
            return waiter.due_ms <= overdue_by_ms and not waiter.moved_up

        for tenant in sorted(timely.tenants.values(), key=attrgetter("served")):
            for waiter in filter(may_rise, tenant.waiters):
                if pool := fleet.pool_for(ticket := waiter.ticket):
                    waiter.late = waiter.moved_up = True
                    waiter.aged = waiter.arrived_ms <= aged_by_ms
                    self.queue.line_up(waiter)
                    steps = min(ticket.max_tokens, tuning.stream_steps)
                    work_ms = steps * pool.fastest.stream_ms(ticket.prompt_tokens)
                    work_ms += pool.fastest.chunk_ms(0, ticket.prompt_tokens)
                    share = tuning.oldest_turns / len(timely)
                    self._next_move_ms = now_ms + work_ms / (share * len(pool.ranks))
                    return
