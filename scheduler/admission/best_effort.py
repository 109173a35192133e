"""Places best-effort requests in the room that the others leave, however long that takes."""

from scheduler.admission.fleet import Pool
from scheduler.admission.ledger import Replica
from scheduler.admission.placement import Offer
from scheduler.admission.queue import Waiter
from scheduler.admission.turns import Decision, Turns
from scheduler.messages import BestEffortLoad, Placement, Ticket
from scheduler.step_budget import best_effort_step_ms
from scheduler.tuning import TUNING

NO_LOAD = BestEffortLoad(0, 0, 0, 0, 0.0)


class BestEffortDispatcher(Turns):
    """It has a queue of its own, so a job can neither fill the other queue nor add replicas."""

    def decide(self, now_ms: float) -> list[Decision]:
        decisions: list[Decision] = []
        if self.queue:
            self._review(now_ms)
            while len(self._held) < TUNING.best_effort_held_waiters and (
                first := self.queue.first()
            ):
                if decision := self._consider(first, now_ms):
                    decisions.append(decision)
        return decisions

    def _set_deadline(self, waiter: Waiter, pool: Pool) -> None:
        """It has none. Being due on arrival makes queue and worker take the oldest first."""
        waiter.due_ms = waiter.arrived_ms

    def _weigh(self, waiter: Waiter, pool: Pool, now_ms: float) -> Placement | None:
        ticket, offers = waiter.ticket, []
        matches = self._fleet.prefixes.matches(ticket.prefix_keys)
        for replica in pool.replicas:
            if replica.clearing is None and ticket.prompt_tokens < replica.kv_tokens:
                cached = self._fleet.cached_tokens(ticket, matches, replica.bit)
                if offer := self._offer(ticket, replica, cached, now_ms):
                    offers.append(offer)
        if offers:
            return self._place(waiter, min(offers), now_ms)
        self._hold(waiter, None)
        return None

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
