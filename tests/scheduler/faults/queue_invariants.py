"""Watches admission from outside, and checks that its queue treats every ticket rightly."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from scheduler.admission.core import Admission, RankView
from scheduler.admission.fleet.lag import Lag
from scheduler.admission.queue.bounds import QueueLimits
from scheduler.messages import Deferral, Placement, Reason, Refusal, Report, Ticket, Usage
from scheduler.reservation import blocks_for, reserved_tokens
from scheduler.targets import Targets
from scheduler.tuning import TUNING
from tests.scheduler.faults.invariants import require

PATROL_MS = 250.0
LONGEST_IDLE_MS = 1500.0
# Beside a queue of up to this length, no request is passed over for longer than this.
SHORT_QUEUE, STARVED_MS = 64, 45_000.0
# The most tokens, for its weight, that a tenant gets beyond another that is waiting all the while.
LONGEST_LEAD = 60_000
LONGEST_SEAT_WAIT_MS = 600_000.0


class _Waiting(NamedTuple):
    ticket: Ticket
    arrived_ms: float


def _where(placement: Placement) -> tuple[str, int]:
    return placement.replica_id, placement.rank


class CheckedAdmission(Admission):
    """Holds its own list of the waiting tickets, made from the messages in and out."""

    def __init__(
        self, targets: Targets, limits: QueueLimits, epoch: int, span_tokens: int, lag: Lag
    ) -> None:
        super().__init__(targets, limits, epoch, span_tokens, lag)
        self._span_tokens = span_tokens
        self._own_wait_ms = limits.wait_ms
        self._tickets: dict[str, _Waiting] = {}
        self._deferred: dict[str, _Waiting] = {}
        """Those that wait for a seat. The queue's promises hold from when they have one."""
        self._unreachable: dict[str, Collection[str]] = {}
        self._room_since_ms: dict[str, float] = {}
        self._next_patrol_ms = self._changed_ms = -math.inf
        self._leads: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._unreported: dict[tuple[str, int], tuple[Report, dict[str, int]]] = {}
        """Each rank's last report, and the tokens of each ticket placed on it since."""

    def report(self, replica_id: str, report: Report, now_ms: float) -> bool:
        if changed := super().report(replica_id, report, now_ms):
            self._changed_ms = now_ms
        if any(view.report is report for view in self.ranks()):
            self._unreported[replica_id, report.rank] = report, {}
        return changed

    def used(self, usages: Iterable[Usage], now_ms: float) -> None:
        super().used(usages := list(usages), now_ms)
        for usage in usages:
            self._count_service(usage.tenant, usage.tokens / usage.weight, rivals=())

    def submit(self, ticket: Ticket, now_ms: float) -> Refusal | Deferral | None:
        before = self.queued_requests + self.queued_best_effort
        if (refusal := super().submit(ticket, now_ms)) is None:
            self._tickets[ticket.id] = _Waiting(ticket, now_ms - ticket.waited_ms)
        elif isinstance(refusal, Deferral):
            self._deferred[ticket.id] = _Waiting(ticket, now_ms - ticket.waited_ms)
        else:
            after = self.queued_requests + self.queued_best_effort
            require(after == before, "nobody is pushed out for nothing")
            self._check_refusal(_Waiting(ticket, now_ms), refusal, now_ms)
        return refusal

    def cancel(self, ticket_id: str) -> None:
        self._tickets.pop(ticket_id, None)
        self._deferred.pop(ticket_id, None)
        for _, placed in self._unreported.values():
            placed.pop(ticket_id, None)
        super().cancel(ticket_id)

    def cut_off(self, gateway: str, replica_ids: Collection[str]) -> None:
        self._unreachable[gateway] = replica_ids
        super().cut_off(gateway, replica_ids)

    def drop_gateway(self, gateway: str) -> None:
        self._tickets = {id: w for id, w in self._tickets.items() if w.ticket.gateway != gateway}
        self._deferred = {id: w for id, w in self._deferred.items() if w.ticket.gateway != gateway}
        self._unreachable.pop(gateway, None)
        super().drop_gateway(gateway)

    def decide(self, now_ms: float) -> list[Placement | Refusal]:
        decisions = super().decide(now_ms)
        for id, (_, arrived_ms) in list(self._deferred.items()):
            require(
                now_ms - arrived_ms < LONGEST_SEAT_WAIT_MS, "nobody waits ten minutes for a seat"
            )
            if id not in self._waiting.working_set.line:
                self._tickets[id] = self._deferred.pop(id)._replace(arrived_ms=now_ms)
        placed = []
        for decision in decisions:
            waiting = self._tickets.pop(decision.ticket_id)
            if isinstance(decision, Refusal):
                self._check_refusal(waiting, decision, now_ms)
            else:
                placed.append((waiting, decision))
        for index, (waiting, placement) in enumerate(placed):
            self._check_order(waiting, placement, now_ms)
            self._check_starvation(waiting, now_ms)
            self._check_shares(waiting.ticket, placement)
            self._check_room(waiting.ticket, placement)
            for leader, its_placement in placed[:index]:
                if _where(its_placement) == _where(placement):
                    self._check_sharing(leader.ticket, waiting.ticket, placement)
        if self._tickets and now_ms >= self._next_patrol_ms:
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
            reports = [view.report for view in self.ranks()]
            used = sum(r.shape.total_blocks - r.free_blocks for r in reports)
            large = all(
                2 * ticket.prompt_tokens > r.shape.total_blocks * r.shape.block_size
                for r in reports
            )
            quiet = 2 * used < sum(report.shape.total_blocks for report in reports)
            require(not (large and quiet), "a large prompt holds the blocks that it needs")

    def _check_order(self, waiting: _Waiting, placement: Placement, now_ms: float) -> None:
        """The last free slot must not go to a ticket while a more urgent, smaller one waits."""
        ticket = waiting.ticket
        aged_ms = (self._own_wait_ms or TUNING.wait_gaps * placement.gap_ms) / 2
        if ticket.resumed or ticket.best_effort or now_ms - waiting.arrived_ms >= aged_ms:
            return
        for other, _ in self._tickets.values():
            if (
                other.priority < ticket.priority
                and other.prompt_tokens <= placement.charged_tokens
                and other.max_tokens <= ticket.max_tokens
                and not other.best_effort
                and not self._unreachable.get(other.gateway)
            ):
                slots = any(
                    view.requests < view.report.shape.max_sequences for view in self.ranks()
                )
                require(slots, "room is given out in order of priority")

    def _check_starvation(self, placed: _Waiting, now_ms: float) -> None:
        if len(self._tickets) > SHORT_QUEUE or self._own_wait_ms is not None:
            return
        for ticket, arrived_ms in self._tickets.values():
            if arrived_ms < placed.arrived_ms and self._is_placeable(ticket):
                waited_ms = now_ms - max(arrived_ms, self._changed_ms)
                require(waited_ms < STARVED_MS, "no request starves")

    def _check_shares(self, ticket: Ticket, placement: Placement) -> None:
        """Being on time comes before shares in the order, so this counts late requests."""
        rivals = {
            other.tenant
            for other, _ in self._tickets.values()
            if placement.due_in_ms < 0
            and not (ticket.resumed or ticket.best_effort)
            and other.priority <= ticket.priority
            and self._is_placeable(other)
        }
        self._count_service(ticket.tenant, placement.charged_tokens / ticket.weight, rivals)

    def _count_service(self, tenant: str, served: float, rivals: Collection[str]) -> None:
        waiting = {ticket.tenant for ticket, _ in self._tickets.values()}
        for leader, follower in list(self._leads):
            if follower not in waiting:
                del self._leads[leader, follower]
            elif follower == tenant:
                self._leads[leader, follower] -= served
        for rival in set(rivals) - {tenant}:
            self._leads[tenant, rival] += served
            require(self._leads[tenant, rival] <= LONGEST_LEAD, "tenants get their shares")

    def _is_placeable(self, ticket: Ticket) -> bool:
        return (
            not ticket.best_effort
            and not self._unreachable.get(ticket.gateway)
            and ticket.prompt_tokens < max(self.lengths().values(), default=0)
        )

    def _check_room(self, ticket: Ticket, placement: Placement) -> None:
        if ticket.best_effort:
            return
        report, placed = self._unreported[placement.replica_id, placement.rank]
        placed[ticket.id] = placement.charged_tokens
        requests = report.running + len(placed)
        free_blocks = report.free_blocks + (
            report.best_effort.held_blocks if report.best_effort else 0
        )
        fits = requests == 1 or sum(placed.values()) <= free_blocks * report.shape.block_size
        require(fits and requests <= report.shape.max_sequences, "nothing is reserved twice")

    def _check_sharing(self, leader: Ticket, follower: Ticket, placement: Placement) -> None:
        pairs = zip(leader.prefix_keys, follower.prefix_keys, strict=False)
        shared_tokens = self._span_tokens * sum(ours == theirs for ours, theirs in pairs)
        expected = max(follower.prompt_tokens - shared_tokens, 1)
        require(placement.charged_tokens <= expected, "prompts in flight are in the prefix index")

    def _check_idle_room(self, now_ms: float) -> None:
        before, views = self._room_since_ms, self.ranks()
        # While any replica has prefill, a ticket may rightly wait for that one.
        quiet = not any(view.backlog_tokens for view in views)
        room = {
            id: len([*self._with_room_for(ticket, views)])
            for id, (ticket, _) in self._tickets.items()
        }
        # Each ticket that has room nowhere may hold one replica.
        held = [*room.values()].count(0)
        self._room_since_ms = {
            id: before.get(id, now_ms) for id, replicas in room.items() if quiet and replicas > held
        }
        since_ms = min(self._room_since_ms.values(), default=now_ms)
        require(now_ms - since_ms <= LONGEST_IDLE_MS, "room is never left idle beside a request")

    def _with_room_for(self, ticket: Ticket, views: list[RankView]) -> Iterator[RankView]:
        for view in views:
            report = view.report
            tokens = ticket.prompt_tokens + reserved_tokens(report.reserve_ratio, ticket.max_tokens)
            decode_ms = report.step_time.decode_step_ms(view.requests, report.context_tokens)
            if (
                not (report.draining or ticket.adapter)
                and view.replica_id not in self._unreachable.get(ticket.gateway, ())
                and not (ticket.best_effort and (view.requests or view.has_best_effort))
                and view.requests < report.shape.max_sequences
                and blocks_for(tokens, report.shape.block_size)
                <= report.free_blocks - report.reserved_blocks
                and decode_ms < view.gap_ms / 2
            ):
                yield view
