"""The order in which tickets get their turn: by priority, then tenant's share, then deadline."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from sortedcontainers import SortedList

from scheduler.admission.ledger import Replica
from scheduler.messages import Ticket


@dataclass(slots=True, eq=False)
class Waiter:
    """A ticket in the queue."""

    ticket: Ticket
    arrived_ms: float
    number: int
    due_ms: float = math.inf
    """The deadline that plans aim at, which is `margin_ms` before the client's own."""
    margin_ms: float = 0.0
    late: bool = False
    """It cannot meet its deadline any more, and so yields to those that can."""
    clearing: Replica | None = None
    """The replica that other requests are steered away from, until this one fits."""
    rank: tuple[bool, int, bool, float, int, "Waiter"] | None = None
    """Its entry in its tenant's line, while it is lined up."""

    def clear(self, replica: Replica | None) -> None:
        if self.clearing is not None:
            self.clearing.cleared_for = None
        if replica is not None:
            replica.cleared_for = self.ticket.id
        self.clearing = replica


@dataclass(slots=True, eq=False)
class _Tenant:
    served_tokens: int
    number: int
    waiters: int = 0
    line: SortedList = field(default_factory=SortedList)
    turn: tuple[bool, int, bool, int, int, "_Tenant"] | None = None


class Queue:
    """Holds every waiter. Only those that are lined up take turns; the rest are set aside.

    Each tenant has a line of its own, and the tenants take turns by the head of their lines.
    """

    def __init__(self) -> None:
        self.tokens = 0
        self._waiters: OrderedDict[str, Waiter] = OrderedDict()
        self._tenants: dict[str, _Tenant] = {}
        self._turns = SortedList()
        self._numbers = itertools.count()
        # A new tenant starts with as many served tokens as the tenant that was served last, so
        # that staying away earns it no credit.
        self._level_tokens = 0

    def __len__(self) -> int:
        return len(self._waiters)

    def __iter__(self) -> Iterator[Waiter]:
        """Oldest first."""
        return iter(self._waiters.values())

    def get(self, ticket_id: str) -> Waiter | None:
        return self._waiters.get(ticket_id)

    def longest_wait_ms(self, now_ms: float) -> float:
        return next((now_ms - waiter.arrived_ms for waiter in self), 0.0)

    def tenants_with(self, tenant: str) -> int:
        """How many tenants the queue would have with this one in it."""
        return len(self._tenants) + (tenant not in self._tenants)

    def pushed_out_by(self, tenant: str) -> Waiter | None:
        """In a full queue, who gives way to a tenant that has less than an even share of it."""
        mine = self._tenants[tenant].waiters if tenant in self._tenants else 0
        if mine + 1 > len(self) // self.tenants_with(tenant):
            return None
        line = max(self._tenants.values(), key=lambda other: other.waiters).line
        return line[-1][-1] if line and not line[-1][-1].ticket.resumed else None

    def add(self, ticket: Ticket, arrived_ms: float) -> Waiter:
        waiter = self._waiters[ticket.id] = Waiter(ticket, arrived_ms, next(self._numbers))
        if ticket.tenant not in self._tenants:
            self._tenants[ticket.tenant] = _Tenant(self._level_tokens, waiter.number)
        self._tenants[ticket.tenant].waiters += 1
        self.tokens += ticket.prompt_tokens
        return waiter

    def remove(self, waiter: Waiter, served_tokens: int = 0) -> None:
        ticket, tenant = waiter.ticket, self._tenants[waiter.ticket.tenant]
        if served_tokens:
            self._level_tokens = max(self._level_tokens, tenant.served_tokens)
            tenant.served_tokens += served_tokens
        self.set_aside(waiter)
        waiter.clear(None)
        del self._waiters[ticket.id]
        self.tokens -= ticket.prompt_tokens
        tenant.waiters -= 1
        if not tenant.waiters:
            del self._tenants[ticket.tenant]

    def standing(self, waiter: Waiter) -> tuple[int, int]:
        """Lower for a waiter whose tenant has the better claim to the next turn."""
        return waiter.ticket.priority, self._tenants[waiter.ticket.tenant].served_tokens

    def first(self) -> Waiter | None:
        return self._turns[0][-1].line[0][-1] if self._turns else None

    def line_up(self, waiter: Waiter) -> None:
        ticket, tenant = waiter.ticket, self._tenants[waiter.ticket.tenant]
        if waiter.rank:
            tenant.line.remove(waiter.rank)
        fresh = not ticket.resumed
        turn_ms = waiter.arrived_ms if waiter.late else waiter.due_ms
        waiter.rank = fresh, ticket.priority, waiter.late, turn_ms, waiter.number, waiter
        tenant.line.add(waiter.rank)
        self._update_turn(tenant)

    def set_aside(self, waiter: Waiter) -> None:
        tenant = self._tenants[waiter.ticket.tenant]
        if waiter.rank:
            tenant.line.remove(waiter.rank)
            waiter.rank = None
        self._update_turn(tenant)

    def _update_turn(self, tenant: _Tenant) -> None:
        if tenant.turn:
            self._turns.remove(tenant.turn)
            tenant.turn = None
        if tenant.line:
            fresh, priority, late = tenant.line[0][:3]
            tenant.turn = fresh, priority, late, tenant.served_tokens, tenant.number, tenant
            self._turns.add(tenant.turn)
