"""Decides which request with a latency target is placed now, and which is refused.

Two rules hold throughout. Room is not left idle beside a request that could use it, except while a
replica is cleared for a large prompt. And a request never takes room that a more urgent one could.
"""

import heapq
import math
from collections.abc import Iterator

from scheduler.admission import bounds, placement, refusals
from scheduler.admission.bounds import QueueLimits
from scheduler.admission.clearing import Clearings, is_closed
from scheduler.admission.fleet import Fleet, Pool
from scheduler.admission.grants import Granter
from scheduler.admission.ledger import Replica
from scheduler.admission.placement import Offer
from scheduler.admission.prefix_index import Match
from scheduler.admission.queue import Queue, Waiter
from scheduler.admission.quotas import Quotas
from scheduler.admission.turns import Decision, Turns
from scheduler.messages import Placement, Report, Ticket
from scheduler.reservation import reserved_tokens
from scheduler.tuning import TUNING


class Dispatcher(Turns):
    def __init__(
        self, fleet: Fleet, queue: Queue, granter: Granter, quotas: Quotas, limits: QueueLimits
    ) -> None:
        super().__init__(fleet, queue, granter, quotas)
        self._limits = limits
        self._clearings = Clearings(fleet)
        self._searches = 0
        self._next_pass_ms = self._next_ageing_ms = -math.inf
        self._room_kept_for, self._room_kept_until_ms = 0, -math.inf
        """The most urgent priority that was lately placed on time, and how long that counts."""
        self._kept_from: dict[Replica, int] = {}
        """The most urgent priority that was denied each replica's kept room since the review."""

    def decide(self, now_ms: float) -> list[Decision]:
        if not self.queue:
            return []
        decisions: list[Decision | None] = []
        if review := self._review(now_ms):
            self._kept_from.clear()
            decisions += self._offer_cleared_replicas(now_ms)
        most_held = TUNING.max_held_waiters + (len(self._held) if review else 0)
        while len(self._held) < most_held and (first := self.queue.first()):
            if not review and self._held and self._is_outranked(first):
                break  # Room may have come free since. The next review offers it in order.
            decisions.append(self._consider(first, now_ms))
        if review and now_ms >= self._next_pass_ms:
            self._next_pass_ms = now_ms + TUNING.pass_ms_per_waiter * len(self.queue)
            decisions += self._fit_smaller_ones(now_ms)
            decisions += self._expire_or_age(now_ms)
        return [decision for decision in decisions if decision]

    def line_up(self, waiter: Waiter, now_ms: float) -> None:
        super().line_up(waiter, now_ms)
        if waiter in self._unserved:
            self._clearings.end(waiter)

    def _offer_cleared_replicas(self, now_ms: float) -> Iterator[Decision | None]:
        """Gives each waiter for which a replica is closed the first turn of its priority.

        It is late, and would otherwise queue behind the very requests that it holds up.
        """
        for waiter in sorted(self._clearings.firm(), key=lambda waiter: waiter.ticket.priority):
            while len(self._held) < TUNING.max_held_waiters and (first := self.queue.first()):
                if not first.ticket.resumed and first.ticket.priority >= waiter.ticket.priority:
                    break
                yield self._consider(first, now_ms)
            yield self._consider(waiter, now_ms)

    @property
    def _overloaded(self) -> bool:
        return len(self.queue) > TUNING.max_held_waiters

    def _set_deadline(self, waiter: Waiter, pool: Pool) -> None:
        targets = self._fleet.targets.of(waiter.ticket.service_class)
        allowed_ms = targets.first_token_ms(pool.fastest, waiter.ticket.prompt_tokens)
        planned_ms = self._fleet.lag.planned_ms(allowed_ms, targets.gap_for(pool.fastest))
        waiter.due_ms, waiter.margin_ms = waiter.arrived_ms + planned_ms, allowed_ms - planned_ms

    def _remove(self, waiter: Waiter, served_tokens: int = 0) -> None:
        self._clearings.end(waiter)
        super()._remove(waiter, served_tokens)

    def _is_outranked(self, waiter: Waiter) -> bool:
        ticket = waiter.ticket
        return not ticket.resumed and any(h.ticket.priority < ticket.priority for h in self._held)

    def _weigh(self, waiter: Waiter, pool: Pool, now_ms: float) -> Placement | None:
        ticket = waiter.ticket
        matches = self._fleet.prefixes.matches(ticket.prefix_keys)
        if not waiter.late and not ticket.resumed:
            cached = self._fleet.cached_tokens(ticket, matches)
            soonest_ms = now_ms + pool.fastest.chunk_ms(cached, ticket.prompt_tokens - cached)
            if soonest_ms > waiter.due_ms:
                waiter.late = True
                self.queue.line_up(waiter)
                return None

        best = self._best_offer(waiter, pool, matches, now_ms)
        if best and (ticket.resumed or self._goes_now(waiter, best, pool)):
            self._note_placement(ticket, best, now_ms)
            return self._place(waiter, best, now_ms)
        if best is None or (best.late and not waiter.late):
            firm = waiter.late and (pool.needs_a_whole_replica(ticket) or not self._overloaded)
            self._clearings.begin(waiter, pool, matches, now_ms, firm=firm)
        self._hold(waiter, best)
        return None

    def _note_placement(self, ticket: Ticket, offer: Offer, now_ms: float) -> None:
        self._fleet.class_used(ticket.service_class, now_ms)
        lapsed = now_ms >= self._room_kept_until_ms
        if not offer.late and (lapsed or ticket.priority <= self._room_kept_for):
            self._room_kept_for = ticket.priority
            self._room_kept_until_ms = now_ms + TUNING.room_kept_gaps * offer.replica.gap_ms

    def _goes_now(self, waiter: Waiter, offer: Offer, pool: Pool) -> bool:
        if not offer.ready or self._jumps_a_turn(waiter, offer):
            return False
        if not offer.late or self._clearings.is_firm(waiter):
            return True
        # A request that will miss its deadline gets only the time that nobody else can use.
        if any(
            awaited is not None
            and awaited.replica is offer.replica
            and not held.late
            and held.ticket.priority <= waiter.ticket.priority
            for held, awaited in self._held.items()
        ):
            return False
        # While a backlog is clearing, a replica may yet turn out able to meet the deadline.
        return waiter.late or not any(replica.backlog_tokens for replica in pool.replicas)

    def _jumps_a_turn(self, waiter: Waiter, offer: Offer) -> bool:
        """Whether this would take the place that another tenant, further ahead, is waiting for."""
        return any(
            awaited is not None
            and awaited.replica is offer.replica
            and not awaited.late
            and held.ticket.tenant != waiter.ticket.tenant
            and self.queue.standing(held) < self.queue.standing(waiter)
            and not placement.much_smaller(offer.work_ms, awaited.work_ms)
            for held, awaited in self._held.items()
        )

    def _best_offer(
        self, waiter: Waiter, pool: Pool, matches: list[Match], now_ms: float, insist: bool = False
    ) -> Offer | None:
        ticket, replicas = waiter.ticket, pool.replicas
        if ticket.prompt_tokens >= pool.least_kv_tokens:
            replicas = [replica for replica in replicas if ticket.prompt_tokens < replica.kv_tokens]
        if self._clearings.any():
            replicas = [replica for replica in replicas if not is_closed(replica, ticket)]
        if self._held and not insist and self._is_outranked(waiter):
            taken = {
                awaited.replica
                for held, awaited in self._held.items()
                if awaited and held.ticket.priority < ticket.priority
            }
            replicas = [replica for replica in replicas if replica not in taken]

        waiter.tightness = self._fleet.tightness(ticket.service_class, pool, now_ms)
        tight_class = ticket.service_class if waiter.tightness else None
        self._searches += 1
        offers = []
        listed = placement.shortlist(replicas, matches, self._searches, tight_class, ticket.adapter)
        for replica in listed:
            cached = self._fleet.cached_tokens(ticket, matches, replica.bit)
            offer = placement.offer(waiter, replica, cached, now_ms, insist=insist)
            if offer and self._takes_kept_room(waiter, offer, now_ms):
                denied = self._kept_from.get(replica, ticket.priority)
                self._kept_from[replica] = min(denied, ticket.priority)
            elif offer:
                offers.append(offer)
        return min(offers, default=None)

    def _takes_kept_room(self, waiter: Waiter, offer: Offer, now_ms: float) -> bool:
        """Whether a late request would take the room that the next on-time one is about to need.

        Nor may any request take room that a more urgent one has been denied for that reason.
        """
        ticket = waiter.ticket
        if offer.fullness <= TUNING.room_for_the_late or ticket.resumed:
            return False
        return ticket.priority > self._kept_from.get(offer.replica, ticket.priority) or (
            offer.late
            and now_ms < self._room_kept_until_ms
            and ticket.priority >= self._room_kept_for
            and not self._clearings.is_firm(waiter)
        )

    def _fit_smaller_ones(self, now_ms: float) -> Iterator[Decision | None]:
        """When all the held waiters lack room, gives much smaller ones their turn from anywhere."""
        if len(self._held) < TUNING.max_held_waiters or any(self._held.values()):
            return
        least = min(waiter.ticket.prompt_tokens for waiter in self._held)
        smaller = (
            waiter
            for waiter in self.queue
            if waiter.rank and placement.much_smaller(waiter.ticket.prompt_tokens, least)
        )
        for waiter in heapq.nsmallest(
            TUNING.max_held_waiters,
            smaller,
            key=lambda waiter: (self.queue.standing(waiter), waiter.ticket.prompt_tokens),
        ):
            yield self._consider(waiter, now_ms)

    def _expire_or_age(self, now_ms: float) -> Iterator[Decision]:
        """Refuses those that have waited their limit, and may force in one that has waited half."""
        old_before_ms = now_ms - bounds.usual_wait_ms(self._fleet, self._limits) / 2
        for waiter in [waiter for waiter in self.queue if waiter.arrived_ms <= old_before_ms]:
            ticket, waited_ms = waiter.ticket, now_ms - waiter.arrived_ms
            may_age = now_ms >= self._next_ageing_ms
            if not may_age and waited_ms < 2 * (now_ms - old_before_ms):
                continue
            pool = self._fleet.pool_for(ticket)
            limit_ms = bounds.wait_limit_ms(waiter, self._fleet, self._limits)
            if ticket.accepted:
                # Its request is under way. Only a lasting lack of any replica ends it.
                expired = now_ms - self._unserved.get(waiter, now_ms) >= limit_ms
            else:
                expired = waited_ms >= limit_ms
            if expired:
                self.withdraw(waiter)
                yield (refusals.waited_too_long if pool else refusals.no_replica)(ticket, waited_ms)
            elif pool and may_age and waited_ms >= limit_ms / 2:
                yield from self._force_in(waiter, pool, now_ms)

    def _force_in(self, waiter: Waiter, pool: Pool, now_ms: float) -> Iterator[Placement]:
        ticket = waiter.ticket
        matches = self._fleet.prefixes.matches(ticket.prefix_keys)
        if offer := self._best_offer(waiter, pool, matches, now_ms, insist=True):
            cost_ms = offer.work_ms + _decoding_ms(ticket, offer.replica.report)
            share = TUNING.aged_share if self._overloaded else TUNING.short_queue_aged_share
            self._next_ageing_ms = now_ms + cost_ms / (share * len(pool.replicas))
            yield self._place(waiter, offer, now_ms)


def _decoding_ms(ticket: Ticket, report: Report) -> float:
    """A guess at the device time that a request's output will take."""
    output_tokens = reserved_tokens(report.reserve_ratio, ticket.max_tokens)
    return output_tokens * report.step_time.stream_ms(ticket.prompt_tokens)
