"""The one order of waiters: resumed, priority, on time, tenant's share, deadline.

Best-effort waiters come after all others, and in the same order among themselves.
"""

import itertools
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any

from sortedcontainers import SortedList

from scheduler.admission.queue.shares import Lane, Shares, Tenant, Waiter
from scheduler.messages import Ticket, Usage

Turn = tuple[Any, ...]
"""A place in the order. It ends with the waiter that has it."""


@dataclass(slots=True)
class _Line:
    """One tenant's waiters in one lane, by rank, and the turn of the first."""

    ranks: SortedList = field(default_factory=SortedList)
    turn: Turn | None = None


class Queue:
    """Holds every waiter. Those that are lined up take turns, and the rest are set aside.

    The lanes share one order. They are kept apart only so that `first` can pass over a whole lane,
    however long it is.
    """

    def __init__(self) -> None:
        self.timely, self.best_effort = Shares(), Shares()
        self.spoken: set[Waiter] = set()
        """Those of the timely that need a speaker."""
        self._waiters: dict[str, Waiter] = {}
        self._lined_up: dict[Waiter, tuple[Lane, Turn]] = {}
        self._lines: dict[Tenant, dict[Lane, _Line]] = {}
        self._turns: dict[Lane, SortedList] = {}
        self._numbers = itertools.count()

    def __len__(self) -> int:
        return len(self._waiters)

    def __contains__(self, waiter: Waiter) -> bool:
        return self._waiters.get(waiter.ticket.id) is waiter

    def __iter__(self) -> Iterator[Waiter]:
        return iter(self._waiters.values())

    def get(self, ticket_id: str) -> Waiter | None:
        return self._waiters.get(ticket_id)

    def shares(self, best_effort: bool) -> Shares:
        return self.best_effort if best_effort else self.timely

    def add(self, ticket: Ticket, arrived_ms: float) -> Waiter:
        """The new waiter is set aside."""
        waiter = self._waiters[ticket.id] = Waiter(ticket, arrived_ms, next(self._numbers))
        self.shares(ticket.best_effort).add(waiter)
        if ticket.speech and not ticket.best_effort:
            self.spoken.add(waiter)
        return waiter

    def remove(self, waiter: Waiter, served_tokens: int = 0) -> None:
        tenant = self._tenant(waiter)
        self._leave_line(waiter)
        del self._waiters[waiter.ticket.id]
        self.spoken.discard(waiter)
        self.shares(waiter.ticket.best_effort).remove(waiter, served_tokens)
        self._update_turns(tenant)

    def count_output(self, usage: Usage) -> None:
        shares = self.shares(usage.best_effort)
        shares.count_output(usage.tenant, usage.tokens, usage.weight)
        if tenant := shares.tenants.get(usage.tenant):
            self._update_turns(tenant)

    def first(self, passing_over: Container[Lane] = ()) -> Waiter | None:
        heads = [turns[0] for lane, turns in self._turns.items() if lane not in passing_over]
        return min(heads)[-1] if heads else None

    def turn_of(self, waiter: Waiter) -> Turn:
        urgency, yields, *own_place = waiter.rank
        tenant = self._tenant(waiter)
        return urgency, yields, tenant.served, tenant.number, *own_place, waiter

    def line_up(self, waiter: Waiter) -> None:
        """Call this again when a waiter's lane or rank has changed."""
        self.set_aside(waiter)
        tenant, lane, rank = self._tenant(waiter), waiter.lane, (*waiter.rank, waiter)
        lines = self._lines.setdefault(tenant, {})
        line = lines.get(lane) or lines.setdefault(lane, _Line())
        line.ranks.add(rank)
        self._lined_up[waiter] = lane, rank
        if line.ranks[0] is rank:
            self._update_turn(tenant, lane)

    def set_aside(self, waiter: Waiter) -> None:
        if lane := self._leave_line(waiter):
            self._update_turn(self._tenant(waiter), lane)

    def _leave_line(self, waiter: Waiter) -> Lane | None:
        """Returns the lane that it was in, whose turn is now out of date."""
        if (entry := self._lined_up.pop(waiter, None)) is None:
            return None
        lane, rank = entry
        self._lines[self._tenant(waiter)][lane].ranks.remove(rank)
        return lane

    def _tenant(self, waiter: Waiter) -> Tenant:
        return self.shares(waiter.ticket.best_effort).tenants[waiter.ticket.tenant]

    def _update_turns(self, tenant: Tenant) -> None:
        for lane in [*self._lines.get(tenant, ())]:
            self._update_turn(tenant, lane)

    def _update_turn(self, tenant: Tenant, lane: Lane) -> None:
        lines = self._lines[tenant]
        line, turns = lines[lane], self._turns.get(lane)
        if turns is None:
            turns = self._turns[lane] = SortedList()
        if line.turn:
            turns.remove(line.turn)
        if line.ranks:
            line.turn = self.turn_of(line.ranks[0][-1])
            turns.add(line.turn)
            return
        del lines[lane]
        if not lines:
            del self._lines[tenant]
        if not turns:
            del self._turns[lane]
