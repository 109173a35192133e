"""Empties the queue: decides which waiting request is placed now, and which is refused."""

import math
from collections.abc import Iterator

from scheduler.admission import bounds, placement, refusals
from scheduler.admission.bounds import QueueLimits
from scheduler.admission.fleet import Fleet, Pool
from scheduler.admission.forecast import Charge
from scheduler.admission.grants import Granter
from scheduler.admission.placement import Offer
from scheduler.admission.prefix_index import Match
from scheduler.admission.queue import Queue, Waiter
from scheduler.messages import Placement, Refusal, Report, Ticket
from scheduler.reservation import reserved_tokens
from scheduler.tuning import TUNING


class Dispatcher:
    """Each waiter is in one of three places: lined up in the queue, held, or unserved.

    A held waiter had its turn, but no replica could start it. It lines up again at the next review.
    An unserved waiter has no replica to go to at all. It lines up again when the replicas change.
    """

    def __init__(self, fleet: Fleet, queue: Queue, granter: Granter, limits: QueueLimits) -> None:
        self._fleet = fleet
        self._queue = queue
        self._granter = granter
        self._limits = limits
        self._held: dict[Waiter, Offer | None] = {}
        """Each held waiter, with the offer that it is waiting to take up, if it had one."""
        self._unserved: dict[Waiter, None] = {}
        self._searches = 0
        self._next_review_ms = self._next_ageing_ms = -math.inf

    def line_up(self, waiter: Waiter) -> None:
        """Gives a waiter its deadline and its place in line."""
        fleet, ticket = self._fleet, waiter.ticket
        pool = fleet.pool_for(ticket)
        if pool is None:
            self._queue.set_aside(waiter)
            self._unserved[waiter] = None
            return
        allowed_ms = fleet.targets.first_token_ms(pool.fastest, ticket.prompt_tokens)
        planned_ms = fleet.lag.planned_ms(allowed_ms, fleet.targets.gap_for(pool.fastest))
        waiter.due_ms, waiter.margin_ms = waiter.arrived_ms + planned_ms, allowed_ms - planned_ms
        self._queue.line_up(waiter)

    def replicas_changed(self) -> None:
        unserved, self._unserved = self._unserved, {}
        for waiter in unserved:
            self.line_up(waiter)

    def remove(self, waiter: Waiter, served_tokens: int = 0) -> None:
        self._queue.remove(waiter, served_tokens)
        self._held.pop(waiter, None)
        self._unserved.pop(waiter, None)

    def decide(self, now_ms: float) -> list[Placement | Refusal]:
        decisions: list[Placement | Refusal] = []
        if not self._queue:
            return decisions
        if review := now_ms >= self._next_review_ms:
            self._next_review_ms = now_ms + TUNING.review_every_ms
            for waiter in self._held:
                self._queue.line_up(waiter)
            self._held.clear()
        while len(self._held) < TUNING.max_held_waiters and (first := self._queue.first()):
            if decision := self._consider(first, now_ms):
                decisions.append(decision)
        if review:
            decisions += self._expire_or_age_oldest(now_ms)
        return decisions

    def _consider(self, waiter: Waiter, now_ms: float) -> Placement | Refusal | None:
        """Decides on the first waiter in line, or else moves it out of the others' way."""
        ticket = waiter.ticket
        pool = self._fleet.pool_for(ticket)
        if pool is None:
            self.line_up(waiter)
            return None
        if ticket.prompt_tokens >= pool.most_kv_tokens:
            self.remove(waiter)
            return refusals.too_large(ticket, pool.most_kv_tokens)

        matches = self._fleet.prefixes.matches(ticket.prefix_keys)
        if not waiter.late and not ticket.resumed:
            cached = self._fleet.cached_tokens(ticket, matches)
            soonest_ms = now_ms + pool.fastest.chunk_ms(cached, ticket.prompt_tokens - cached)
            if soonest_ms > waiter.due_ms:
                waiter.late = True
                self._queue.line_up(waiter)
                return None

        best = self._best_offer(waiter, pool, matches, now_ms)
        if best and (ticket.resumed or self._goes_now(waiter, best, pool)):
            return self._place(waiter, best, now_ms)
        if best is None or (best.late and not waiter.late):
            self._clear_a_replica(waiter, pool, matches, now_ms)
        self._queue.set_aside(waiter)
        self._held[waiter] = best
        return None

    def _clear_a_replica(
        self, waiter: Waiter, pool: Pool, matches: list[Match], now_ms: float
    ) -> None:
        """Smaller requests would otherwise take each block as it comes free."""
        ticket = waiter.ticket
        if (
            waiter.clearing in pool.replicas
            or ticket.prompt_tokens < TUNING.clear_above_share * pool.least_kv_tokens
        ):
            return
        candidates = []
        for replica in pool.replicas:
            if replica.cleared_for is None and ticket.prompt_tokens < replica.kv_tokens:
                cached = self._fleet.cached_tokens(ticket, matches, replica.bit)
                if offer := placement.offer(waiter, replica, cached, now_ms, insist=True):
                    missing_blocks = offer.blocks - replica.forecast(now_ms).free_blocks
                    candidates.append((offer.late, missing_blocks, offer))
        if candidates:
            waiter.clear(min(candidates)[-1].replica)

    def _goes_now(self, waiter: Waiter, offer: Offer, pool: Pool) -> bool:
        if not offer.ready or self._jumps_a_turn(waiter, offer):
            return False
        if not offer.late:
            return True
        # A request that will miss its deadline gets only the time that nobody else can use.
        if any(not held.late for held in self._held):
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
            and self._queue.standing(held) < self._queue.standing(waiter)
            and not placement.much_smaller(offer.work_ms, awaited.work_ms)
            for held, awaited in self._held.items()
        )

    def _best_offer(
        self, waiter: Waiter, pool: Pool, matches: list[Match], now_ms: float, insist: bool = False
    ) -> Offer | None:
        ticket, replicas = waiter.ticket, pool.replicas
        if ticket.prompt_tokens >= pool.least_kv_tokens:
            replicas = [replica for replica in replicas if ticket.prompt_tokens < replica.kv_tokens]
        self._searches += 1
        offers = []
        for replica in placement.shortlist(replicas, matches, self._searches):
            cached = self._fleet.cached_tokens(ticket, matches, replica.bit)
            if offer := placement.offer(waiter, replica, cached, now_ms, insist=insist):
                offers.append(offer)
        return min(offers, default=None)

    def _place(self, waiter: Waiter, offer: Offer, now_ms: float) -> Placement:
        ticket, replica = waiter.ticket, offer.replica
        charge = Charge(
            now_ms + replica.lifetime_ms,
            waiter.due_ms,
            offer.work_ms,
            offer.new_tokens,
            ticket.prompt_tokens,
            offer.blocks,
        )
        replica.charge(ticket, charge, now_ms)
        self.remove(waiter, served_tokens=offer.new_tokens)
        return Placement(
            ticket_id=ticket.id,
            gateway=ticket.gateway,
            replica_id=replica.id,
            grant=self._granter.for_placement(replica, now_ms),
            due_in_ms=waiter.due_ms - now_ms,
            charged_tokens=offer.new_tokens,
            margin_ms=waiter.margin_ms,
            gap_ms=replica.target_ms,
        )

    def _expire_or_age_oldest(self, now_ms: float) -> Iterator[Placement | Refusal]:
        """Refuses those that have waited their limit, and may force in one that has waited half."""
        while oldest := next(iter(self._queue), None):
            ticket, waited_ms = oldest.ticket, now_ms - oldest.arrived_ms
            pool = self._fleet.pool_for(ticket)
            limit_ms = bounds.wait_limit_ms(oldest, self._fleet, self._limits)
            if waited_ms >= limit_ms:
                self.remove(oldest)
                yield (refusals.waited_too_long if pool else refusals.no_replica)(ticket, waited_ms)
                continue
            if pool and waited_ms >= limit_ms / 2 and now_ms >= self._next_ageing_ms:
                matches = self._fleet.prefixes.matches(ticket.prefix_keys)
                if offer := self._best_offer(oldest, pool, matches, now_ms, insist=True):
                    cost_ms = offer.work_ms + _decoding_ms(ticket, offer.replica.report)
                    short = len(self._queue) <= TUNING.max_held_waiters
                    share = TUNING.short_queue_aged_share if short else TUNING.aged_share
                    self._next_ageing_ms = now_ms + cost_ms / (share * len(pool.replicas))
                    yield self._place(oldest, offer, now_ms)
            return


def _decoding_ms(ticket: Ticket, report: Report) -> float:
    """A guess at the device time that a request's output will take."""
    output_tokens = reserved_tokens(report.reserve_ratio, ticket.max_tokens)
    return output_tokens * report.step_time.stream_ms(ticket.prompt_tokens)
