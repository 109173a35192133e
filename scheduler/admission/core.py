"""The one queue, and the decisions that empty it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from scheduler.admission import demand, grants, placement
from scheduler.admission import refusals as bounds
from scheduler.admission.fleet import Fleet, Pool
from scheduler.admission.ledger import Charge, Replica
from scheduler.admission.placement import Offer
from scheduler.admission.queue import Queue, Waiter
from scheduler.admission.refusals import QueueLimits
from scheduler.gateway import jitter
from scheduler.messages import Grant, Placement, Refusal, Report, Ticket
from scheduler.targets import Targets
from scheduler.worker.chunks import MAX_RESERVED_TOKENS

# Up to this many waiters that no replica can start yet are passed over for those behind them, and
# weighed again at the next review. That bounds the work, however long the queue.
MOST_HELD = 16
REVIEW_EVERY_MS = 15.0
SURVEY_EVERY_MS = 100.0
# Aims this far inside each deadline, for the errors of the step-time model.
DEADLINE_SHARE = 0.98
# The allowance for lag takes at most this share of a deadline.
MOST_LAG = 0.3
# Once the oldest waiter has used half its wait, this share of the cluster's time goes to it and
# its successors, whatever their priority or deadline.
AGED_SHARE = 0.01
# How long a grant, or a charge that no report confirms, stays in force.
LIFETIME_GAPS = 40
LEAST_LIFETIME_MS = 2000.0


@dataclass(frozen=True, slots=True)
class ReplicaView:
    """One replica as admission sees it, placements on their way included."""

    id: str
    report: Report
    prefill_budget: int
    """The current grant, in tokens a step beside the decodes last reported."""
    backlog_tokens: int
    gap_ms: float


class Admission:
    def __init__(
        self,
        targets: Targets,
        limits: QueueLimits,
        epoch: int,
        span_tokens: int,
        lag_gaps: float = 0.0,
    ) -> None:
        """`lag_gaps` is the time that a first token spends where no plan sees it, in gaps."""
        self.targets = targets
        self._lag_gaps = lag_gaps
        self.jitter_ms = 0.0
        """Kept back from each gap. A replica's plans allow for it from its next report."""
        self._limits = limits
        self._epoch = epoch
        self._span_tokens = span_tokens
        self._fleet = Fleet(limits.prefix_keys)
        self._queue = Queue()
        self._held: dict[Waiter, Offer | None] = {}
        """Waiters passed over since the last review, each with the offer that it awaits."""
        self._unserved: dict[Waiter, None] = {}
        """Waiters whose model has no replica."""
        self._pushed_out: list[Refusal] = []
        self._grants = self._looks = 0
        self._backlog_steps = 0.0
        self._next_review_ms = self._next_survey_ms = self._next_ageing_ms = -math.inf
        self._serving_since_ms = -math.inf

    @property
    def queued_requests(self) -> int:
        return len(self._queue)

    @property
    def queued_tokens(self) -> int:
        return self._queue.tokens

    def replicas(self) -> list[ReplicaView]:
        self._backlog_steps = self._fleet.backlog_steps(self._queue.tokens)
        return [self._view(replica) for replica in self._fleet]

    def replicas_wanted(self, now_ms: float) -> dict[str, float]:
        """Each serving replica's share of the number of replicas that the load needs."""
        queue = self._queue
        return demand.replicas_wanted(self._fleet.serving(), len(queue), queue.tokens, now_ms)

    def retarget(self, targets: Targets) -> None:
        """Requests that are already queued keep their deadlines."""
        self.targets = targets
        for replica in self._fleet:
            replica.update(replica.report, targets, self.jitter_ms, replica.reported_ms)

    def jittered(self, peak_ms: float) -> None:
        gap_ms = max((replica.target_ms for replica in self._fleet), default=0.0)
        self.jitter_ms = jitter.allowance_ms(self.jitter_ms, peak_ms, gap_ms)

    def report(self, replica_id: str, report: Report, now_ms: float) -> None:
        was_serving = bool(self._fleet.pools)
        if self._fleet.report(replica_id, report, self.targets, self.jitter_ms, now_ms):
            if not was_serving:
                self._serving_since_ms = now_ms
            unserved, self._unserved = self._unserved, {}
            for waiter in unserved:
                self._line_up(waiter)

    def remove_replica(self, replica_id: str) -> None:
        self._fleet.remove(replica_id)

    def submit(self, ticket: Ticket, now_ms: float) -> Refusal | None:
        """Queues a ticket, unless it is refused at once. A repeat of a queued one is ignored."""
        if self._queue.get(ticket.id):
            return None
        pool = self._fleet.pools.get(ticket.model)
        if pool and ticket.prompt_tokens >= pool.most_kv_tokens:
            return bounds.too_large(ticket, pool.most_kv_tokens)
        if not ticket.resumed and (refusal := self._make_room(ticket, now_ms)):
            return refusal
        self._line_up(self._queue.add(ticket, now_ms - ticket.waited_ms))
        return None

    def cancel(self, ticket_id: str) -> None:
        if waiter := self._queue.get(ticket_id):
            self._remove(waiter)
        else:
            for replica in self._fleet:
                replica.refund(ticket_id)

    def drop_gateway(self, gateway: str) -> None:
        for waiter in [w for w in self._queue if w.ticket.gateway == gateway]:
            self._remove(waiter)
        self._pushed_out = [refusal for refusal in self._pushed_out if refusal.gateway != gateway]

    def grant(self, replica_id: str, now_ms: float) -> Grant:
        if now_ms >= self._next_survey_ms:
            self._next_survey_ms = now_ms + SURVEY_EVERY_MS
            self._fleet.regroup()
            self._backlog_steps = self._fleet.backlog_steps(self._queue.tokens)
        replica = self._fleet[replica_id]
        self._grants += 1
        return Grant(
            self._epoch,
            self._grants,
            *grants.budget(replica, self._backlog_steps, self.targets, now_ms),
            _lifetime_ms(replica),
            self.targets,
            replica.wants_snapshot,
        )

    def decide(self, now_ms: float) -> list[Placement | Refusal]:
        """All that can be decided now. Call it after new messages, and on a timer."""
        decisions: list[Placement | Refusal] = [*self._pushed_out]
        self._pushed_out.clear()
        if not self._queue:
            return decisions
        if review := now_ms >= self._next_review_ms:
            self._next_review_ms = now_ms + REVIEW_EVERY_MS
            for waiter in self._held:
                self._queue.line_up(waiter)
            self._held.clear()
        while len(self._held) < MOST_HELD and (first := self._queue.first()):
            if decision := self._consider(first, now_ms):
                decisions.append(decision)
        if review:
            decisions += self._look_after_the_oldest(now_ms)
        return decisions

    def _make_room(self, ticket: Ticket, now_ms: float) -> Refusal | None:
        queue, limits = self._queue, self._limits
        if queue.tenants_with(ticket.tenant) > limits.tenants:
            return bounds.too_many_tenants(ticket, limits, queue.longest_wait_ms(now_ms))
        while len(queue) >= limits.queued_requests or (
            queue and queue.tokens + ticket.prompt_tokens > limits.queued_tokens
        ):
            waited_ms = queue.longest_wait_ms(now_ms)
            if (victim := queue.pushed_out_by(ticket.tenant)) is None:
                return bounds.queue_full(ticket, limits, waited_ms)
            self._pushed_out.append(bounds.queue_full(victim.ticket, limits, waited_ms))
            self._remove(victim)
        return None

    def _line_up(self, waiter: Waiter) -> None:
        pool = self._fleet.pools.get(waiter.ticket.model)
        if pool is None:
            self._queue.set_aside(waiter)
            self._unserved[waiter] = None
            return
        allowed_ms = self.targets.first_token_ms(pool.fastest, waiter.ticket.prompt_tokens)
        # Under overload requests start at the last moment, so any lag left out makes them all late.
        lag_ms = min(self._lag_gaps * self.targets.gap_for(pool.fastest), MOST_LAG * allowed_ms)
        waiter.due_ms = waiter.arrived_ms + DEADLINE_SHARE * allowed_ms - lag_ms
        waiter.margin_ms = waiter.arrived_ms + allowed_ms - waiter.due_ms
        self._queue.line_up(waiter)

    def _remove(self, waiter: Waiter, served_tokens: int = 0) -> None:
        self._queue.remove(waiter, served_tokens)
        self._held.pop(waiter, None)
        self._unserved.pop(waiter, None)

    def _consider(self, waiter: Waiter, now_ms: float) -> Placement | Refusal | None:
        """Decides on the first waiter, or else moves it out of the way."""
        ticket = waiter.ticket
        pool = self._fleet.pools.get(ticket.model)
        if pool is None:
            self._line_up(waiter)
            return None
        if ticket.prompt_tokens >= pool.most_kv_tokens:
            self._remove(waiter)
            return bounds.too_large(ticket, pool.most_kv_tokens)

        matches = self._fleet.prefixes.matches(ticket.prefix_keys)
        if not waiter.late and not ticket.resumed:
            cached = self._cached_tokens(ticket, matches, bits=-1)
            soonest_ms = now_ms + pool.fastest.chunk_ms(cached, ticket.prompt_tokens - cached)
            if soonest_ms > waiter.due_ms:
                waiter.late = True
                self._queue.line_up(waiter)
                return None

        best = self._best_offer(waiter, pool, matches, now_ms)
        if best and (ticket.resumed or self._goes_now(waiter, best, pool)):
            return self._place(waiter, best, now_ms)
        self._queue.set_aside(waiter)
        self._held[waiter] = best
        return None

    def _goes_now(self, waiter: Waiter, offer: Offer, pool: Pool) -> bool:
        if not offer.ready or self._jumps_a_turn(waiter, offer):
            return False
        if not offer.late:
            return True
        # A start that will miss its deadline gets only the time that nobody else can use.
        if any(not held.late for held in self._held):
            return False
        # While a backlog is clearing, a start that is on time may still turn up.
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
        self,
        waiter: Waiter,
        pool: Pool,
        matches: Sequence[tuple[int, int]],
        now_ms: float,
        insist: bool = False,
    ) -> Offer | None:
        ticket, replicas = waiter.ticket, pool.replicas
        if ticket.prompt_tokens >= pool.least_kv_tokens:
            replicas = [replica for replica in replicas if ticket.prompt_tokens < replica.kv_tokens]
        self._looks += 1
        offers = []
        for replica in placement.shortlist(replicas, matches, self._looks):
            cached = self._cached_tokens(ticket, matches, replica.bit)
            if offer := placement.offer(waiter, replica, cached, now_ms, insist=insist):
                offers.append(offer)
        return min(offers, default=None)

    def _cached_tokens(self, ticket: Ticket, matches: Sequence[tuple[int, int]], bits: int) -> int:
        for spans, holders in matches:
            if holders & bits:
                # The last token is always computed, to have something to sample from.
                return min(spans * self._span_tokens, ticket.prompt_tokens - 1)
        return ticket.cached_tokens

    def _place(self, waiter: Waiter, offer: Offer, now_ms: float) -> Placement:
        ticket, replica = waiter.ticket, offer.replica
        charge = Charge(
            now_ms + _lifetime_ms(replica),
            waiter.due_ms,
            offer.work_ms,
            offer.new_tokens,
            ticket.prompt_tokens,
            offer.blocks,
        )
        replica.charge(ticket, charge, now_ms)
        self._remove(waiter, served_tokens=offer.new_tokens)
        grant, due_in_ms = self.grant(replica.id, now_ms), waiter.due_ms - now_ms
        terms = grant, due_in_ms, offer.new_tokens, waiter.margin_ms
        return Placement(ticket.id, ticket.gateway, replica.id, *terms)

    def _look_after_the_oldest(self, now_ms: float) -> Iterator[Placement | Refusal]:
        """Places an aged waiter when their share allows, and refuses those out of time."""
        while oldest := next(iter(self._queue), None):
            ticket, waited_ms = oldest.ticket, now_ms - oldest.arrived_ms
            pool, limit_ms = self._fleet.pools.get(ticket.model), self._wait_limit_ms(oldest)
            if waited_ms >= limit_ms:
                self._remove(oldest)
                yield (bounds.waited_too_long if pool else bounds.no_replica)(ticket, waited_ms)
                continue
            if pool and waited_ms >= limit_ms / 2 and now_ms >= self._next_ageing_ms:
                matches = self._fleet.prefixes.matches(ticket.prefix_keys)
                if offer := self._best_offer(oldest, pool, matches, now_ms, insist=True):
                    cost_ms = offer.work_ms + _decoding_ms(ticket, offer.replica.report)
                    self._next_ageing_ms = now_ms + cost_ms / (AGED_SHARE * len(pool.replicas))
                    yield self._place(oldest, offer, now_ms)
            return

    def _wait_limit_ms(self, waiter: Waiter) -> float:
        if self._limits.wait_ms is not None:
            return self._limits.wait_ms
        pools = self._fleet.pools.values()
        if not pools:
            return bounds.OUTAGE_WAIT_MS
        gap_ms = max(Targets().gap_for(pool.fastest) for pool in pools)
        # Whoever sat out an outage should not be refused just as it ends.
        outage_ms = min(max(self._serving_since_ms - waiter.arrived_ms, 0), bounds.OUTAGE_WAIT_MS)
        return outage_ms + bounds.WAIT_GAPS * gap_ms

    def _view(self, replica: Replica) -> ReplicaView:
        budget = grants.budget(replica, self._backlog_steps, self.targets, replica.reported_ms)
        tokens = min(budget.tokens, grants.spare_tokens(replica, budget.step_ms))
        return ReplicaView(
            replica.id, replica.report, tokens, replica.backlog_tokens, replica.target_ms
        )


def _lifetime_ms(replica: Replica) -> float:
    return max(LIFETIME_GAPS * min(replica.gap_ms, 500), LEAST_LIFETIME_MS)


def _decoding_ms(ticket: Ticket, report: Report) -> float:
    """A guess at the device time that a request's output will take."""
    output_tokens = min(ticket.max_tokens, MAX_RESERVED_TOKENS) * report.reserve_ratio
    step_time = report.step_time
    return output_tokens * (step_time.decode_ms + step_time.context_token_ms * ticket.prompt_tokens)
