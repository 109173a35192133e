"""Watches admission from outside, and checks that its queue treats every ticket rightly."""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from scheduler.admission.bounds import QueueLimits
from scheduler.admission.core import Admission, ReplicaView
from scheduler.admission.lag import Lag
from scheduler.messages import Placement, Reason, Refusal, Ticket
from scheduler.reservation import blocks_for, reserved_tokens
from scheduler.simulation.faults.invariants import require
from scheduler.targets import Targets
from scheduler.tuning import TUNING

PATROL_MS = 250.0
# Longer than room is kept for the next on-time request.
LONGEST_IDLE_MS = 1500.0


class _Waiting(NamedTuple):
    ticket: Ticket
    arrived_ms: float


class CheckedAdmission(Admission):
    """Holds its own list of the waiting tickets, made from the messages in and out."""

    def __init__(
        self, targets: Targets, limits: QueueLimits, epoch: int, span_tokens: int, lag: Lag
    ) -> None:
        super().__init__(targets, limits, epoch, span_tokens, lag)
        self._span_tokens = span_tokens
        self._own_wait_ms = limits.wait_ms
        self._waiting: dict[str, _Waiting] = {}
        self._unreachable: dict[str, Collection[str]] = {}
        self._room_since_ms: dict[str, float] = {}
        self._next_patrol_ms = -math.inf

    def submit(self, ticket: Ticket, now_ms: float) -> Refusal | None:
        before = self.queued_requests + self.queued_best_effort
        if (refusal := super().submit(ticket, now_ms)) is None:
            self._waiting[ticket.id] = _Waiting(ticket, now_ms - ticket.waited_ms)
        else:
            after = self.queued_requests + self.queued_best_effort
            require(after == before, "nobody is pushed out for nothing")
            self._check_refusal(_Waiting(ticket, now_ms), refusal, now_ms)
        return refusal

    def cancel(self, ticket_id: str) -> None:
        self._waiting.pop(ticket_id, None)
        super().cancel(ticket_id)

    def cut_off(self, gateway: str, replica_ids: Collection[str]) -> None:
        self._unreachable[gateway] = replica_ids
        super().cut_off(gateway, replica_ids)

    def drop_gateway(self, gateway: str) -> None:
        self._waiting = {id: w for id, w in self._waiting.items() if w.ticket.gateway != gateway}
        self._unreachable.pop(gateway, None)
        super().drop_gateway(gateway)

    def decide(self, now_ms: float) -> list[Placement | Refusal]:
        decisions = super().decide(now_ms)
        placed = []
        for decision in decisions:
            waiting = self._waiting.pop(decision.ticket_id)
            if isinstance(decision, Refusal):
                self._check_refusal(waiting, decision, now_ms)
            else:
                placed.append((waiting, decision))
        for index, (waiting, placement) in enumerate(placed):
            self._check_order(waiting, placement, now_ms)
            for leader, its_placement in placed[:index]:
                if its_placement.replica_id == placement.replica_id:
                    self._check_sharing(leader.ticket, waiting.ticket, placement)
        if self._waiting and now_ms >= self._next_patrol_ms:
            self._next_patrol_ms = now_ms + PATROL_MS
            self._check_idle_room(now_ms)
        return decisions

    def _check_refusal(self, waiting: _Waiting, refusal: Refusal, now_ms: float) -> None:
        ticket, reason = waiting.ticket, refusal.reason
        if reason not in (Reason.TOO_LARGE, Reason.NO_REPLICA):
            require(not ticket.accepted, "a request is accepted whole")
        if reason in (Reason.WAITED_TOO_LONG, Reason.NO_REPLICA):
            require(not ticket.best_effort, "best-effort work is never refused for waiting")
        if reason is Reason.WAITED_TOO_LONG and self._own_wait_ms is None:
            target_ms = self.targets.of(ticket.service_class).ttft_ms
            require(now_ms - waiting.arrived_ms > target_ms, "nobody is refused within its target")
            reports = [view.report for view in self.replicas()]
            used = sum(r.total_blocks - r.free_blocks for r in reports)
            large = all(2 * ticket.prompt_tokens > r.total_blocks * r.block_size for r in reports)
            quiet = 2 * used < sum(report.total_blocks for report in reports)
            require(not (large and quiet), "a replica is cleared for a large prompt")

    def _check_order(self, waiting: _Waiting, placement: Placement, now_ms: float) -> None:
        """The last free slot must not go to a ticket while a more urgent, smaller one waits."""
        ticket = waiting.ticket
        aged_ms = (self._own_wait_ms or TUNING.wait_gaps * placement.gap_ms) / 2
        if ticket.resumed or ticket.best_effort or now_ms - waiting.arrived_ms >= aged_ms:
            return
        for other, _ in self._waiting.values():
            if (
                other.priority < ticket.priority
                and other.prompt_tokens <= placement.charged_tokens
                and other.max_tokens <= ticket.max_tokens
                and not other.best_effort
                and not self._unreachable.get(other.gateway)
            ):
                slots = any(view.requests < view.report.max_sequences for view in self.replicas())
                require(slots, "room is given out in order of priority")

    def _check_sharing(self, leader: Ticket, follower: Ticket, placement: Placement) -> None:
        pairs = zip(leader.prefix_keys, follower.prefix_keys, strict=False)
        shared_tokens = self._span_tokens * sum(ours == theirs for ours, theirs in pairs)
        expected = max(follower.prompt_tokens - shared_tokens, 1)
        require(placement.charged_tokens <= expected, "prompts in flight are in the prefix index")

    def _check_idle_room(self, now_ms: float) -> None:
        before, views = self._room_since_ms, self.replicas()
        # While any replica has prefill, a ticket may rightly wait for that one.
        quiet = not any(view.backlog_tokens for view in views)
        self._room_since_ms = {
            id: before.get(id, now_ms)
            for id, (ticket, _) in self._waiting.items()
            if quiet and any(self._with_room_for(ticket, views))
        }
        since_ms = min(self._room_since_ms.values(), default=now_ms)
        require(now_ms - since_ms <= LONGEST_IDLE_MS, "room is never left idle beside a request")

    def _with_room_for(self, ticket: Ticket, views: list[ReplicaView]) -> Iterator[ReplicaView]:
        for view in views:
            report = view.report
            tokens = ticket.prompt_tokens + reserved_tokens(report.reserve_ratio, ticket.max_tokens)
            decode_ms = report.step_time.decode_step_ms(view.requests, report.context_tokens)
            if (
                not (report.draining or view.being_cleared)
                and view.id not in self._unreachable.get(ticket.gateway, ())
                and not (ticket.best_effort and (view.requests or view.has_best_effort))
                and view.requests < report.max_sequences
                and blocks_for(tokens, report.block_size)
                <= report.free_blocks - report.reserved_blocks
                and decode_ms < view.gap_ms / 2
            ):
                yield view
