"""Places best-effort requests in the room that the others leave, however long that takes."""

from collections import Counter

from scheduler.admission.fleet import Fleet, Pool
from scheduler.admission.grants import Granter
from scheduler.admission.ledger import Replica
from scheduler.admission.placement import Offer
from scheduler.admission.queue import Queue, Waiter
from scheduler.admission.quotas import Quotas
from scheduler.admission.shelves import Shelves
from scheduler.admission.turns import Decision, Turns
from scheduler.messages import BestEffortLoad, Placement, Ticket
from scheduler.step_budget import best_effort_step_ms
from scheduler.tuning import TUNING

NO_LOAD = BestEffortLoad(0, 0, 0, 0, 0.0)


class BestEffortDispatcher(Turns):
    """It has a queue of its own, so a job can neither fill the other queue nor add replicas.

    Once a few held waiters want the same replicas, those are reserved for them until the next
    review. A waiter that can use no others is shelved, so that the rest of the queue gets its turn.
    """

    def __init__(self, fleet: Fleet, queue: Queue, granter: Granter, quotas: Quotas) -> None:
        super().__init__(fleet, queue, granter, quotas)
        self._held_for: Counter[int] = Counter()
        """How many waiters are held for each set of replicas, given as the sum of their bits."""
        self._reserved_bits = 0
        self._all_reserved = False
        self._shelves = Shelves()

    def decide(self, now_ms: float) -> list[Decision]:
        decisions: list[Decision] = []
        if self.queue:
            self._review(now_ms)
            while not self._all_reserved and (first := self.queue.first()):
                if decision := self._consider(first, now_ms):
                    decisions.append(decision)
        return decisions

    def _review(self, now_ms: float) -> bool:
        if not super()._review(now_ms):
            return False
        self._held_for.clear()
        self._reserved_bits, self._all_reserved = 0, False
        for waiter in self._shelves.take(TUNING.best_effort_held_waiters):
            self.queue.line_up(waiter)
        return True

    def _remove(self, waiter: Waiter, served_tokens: int = 0) -> None:
        self._shelves.discard(waiter)
        super()._remove(waiter, served_tokens)

    def _set_deadline(self, waiter: Waiter, pool: Pool) -> None:
        """It has none. Being due on arrival makes queue and worker take the oldest first."""
        waiter.due_ms = waiter.arrived_ms

    def _weigh(self, waiter: Waiter, pool: Pool, now_ms: float) -> Placement | None:
        ticket, offers = waiter.ticket, []
        roomy = [replica for replica in pool.replicas if ticket.prompt_tokens < replica.kv_tokens]
        usable = [replica for replica in roomy if not replica.bit & self._reserved_bits]
        if not usable:
            self.queue.set_aside(waiter)
            self._shelves.add(waiter, sum(replica.bit for replica in roomy))
            return None
        matches = self._fleet.prefixes.matches(ticket.prefix_keys)
        for replica in usable:
            if replica.clearing is None:
                cached = self._fleet.cached_tokens(ticket, matches, replica.bit)
                if offer := self._offer(ticket, replica, cached, now_ms):
                    offers.append(offer)
        if offers:
            return self._place(waiter, min(offers), now_ms)
        self._hold(waiter, None)
        self._count_held(sum(replica.bit for replica in usable))
        return None

    def _count_held(self, bits: int) -> None:
        self._held_for[bits] += 1
        if self._held_for[bits] == TUNING.best_effort_held_waiters:
            self._reserved_bits |= bits
            self._all_reserved = all(r.bit & self._reserved_bits for r in self._fleet.serving())

    def _offer(
        self, ticket: Ticket, replica: Replica, cached_tokens: int, now_ms: float
    ) -> Offer | None:
        """None unless the replica has the time, the blocks and a slot to spare."""
        report, step_time = replica.report, replica.report.step_time
        load, charges = report.best_effort or NO_LOAD, replica.best_effort_charges.values()
        forecast = replica.forecast(now_ms)
        step_ms = best_effort_step_ms(self._fleet.targets, step_time)
        if forecast.requests:
            step_ms = min(step_ms, replica.gap_ms)
        backlog_ms = forecast.work_ms + load.backlog_ms + sum([c.work_ms for c in charges])
        if backlog_ms > TUNING.horizon_steps * step_ms:
            return None

        blocks, work_ms = replica.needs(ticket, cached_tokens)
        requests = forecast.requests + load.running + len(charges)
        unused = forecast.unused_blocks - load.claimed_blocks - sum([c.blocks for c in charges])
        context_tokens = report.context_tokens + load.context_tokens + ticket.prompt_tokens
        context_tokens += sum([charge.prompt_tokens for charge in charges])
        decode_ms = step_time.decode_step_ms(requests + 1, context_tokens)
        fullness = max(
            1 + TUNING.best_effort_spare_blocks - (unused - blocks) / report.total_blocks,
            (requests + 1) / report.max_sequences,
            decode_ms / (TUNING.decode_share_of_gap * step_ms),
        )
        if requests and fullness > 1:
            return None
        cost = fullness + work_ms / step_ms * TUNING.step_cost
        new_tokens = ticket.prompt_tokens - cached_tokens
        return Offer(False, cost, replica.bit, replica, new_tokens, work_ms, blocks, ready=True)
