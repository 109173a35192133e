"""The order in which tickets get their turn: by priority, then tenant's share, then deadline."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from sortedcontainers import SortedList

from scheduler.messages import Ticket
from scheduler.tuning import TUNING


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
    tightness: float = 0.0
    """The share by which its gap target is shorter than that of the loosest class in use."""
    rank: tuple[bool, int, bool, float, int, "Waiter"] | None = None
    """Its entry in its tenant's line, while it is lined up."""


@dataclass(slots=True, eq=False)
class Tenant:
    served: float
    """The uncached prompt tokens and the output that it has had, divided by its weight."""
    number: int
    waiters: dict[Waiter, None] = field(default_factory=dict)
    bounded_requests: int = 0
    bounded_tokens: int = 0
    line: SortedList = field(default_factory=SortedList)
    turn: tuple[bool, int, bool, float, int, "Tenant"] | None = None

    def last_first(self) -> Iterator[Waiter]:
        """Its waiters, beginning with the one whose turn would come last."""
        yield from (rank[-1] for rank in reversed(self.line))
        yield from (waiter for waiter in reversed(self.waiters) if not waiter.rank)


class Queue:
    """Holds every waiter. Only those that are lined up take turns; the rest are set aside.

    Each tenant has a line of its own, and the tenants take turns by the head of their lines.
    """

    def __init__(self) -> None:
        self.tokens = 0
        self.bounded_requests = self.bounded_tokens = 0
        """What counts against the queue's limits. Gateways limit the accepted tickets."""
        self._waiters: OrderedDict[str, Waiter] = OrderedDict()
        self._tenants: dict[str, Tenant] = {}
        self._turns = SortedList()
        self._numbers = itertools.count()
        # A tenant joins with at least as much `served` as the tenant that was served last, so that
        # staying away earns it no credit. It also keeps what it had beyond that.
        self._level = 0.0
        self._served_of_absent: OrderedDict[str, float] = OrderedDict()

    def __len__(self) -> int:
        return len(self._waiters)

    def __iter__(self) -> Iterator[Waiter]:
        """Oldest first."""
        return iter(self._waiters.values())

    @property
    def tenants(self) -> Mapping[str, Tenant]:
        return self._tenants

    def get(self, ticket_id: str) -> Waiter | None:
        return self._waiters.get(ticket_id)

    def longest_wait_ms(self, now_ms: float) -> float:
        return next((now_ms - waiter.arrived_ms for waiter in self), 0.0)

    def add(self, ticket: Ticket, arrived_ms: float) -> Waiter:
        waiter = self._waiters[ticket.id] = Waiter(ticket, arrived_ms, next(self._numbers))
        if (tenant := self._tenants.get(ticket.tenant)) is None:
            tenant = Tenant(self._recall(ticket.tenant), waiter.number)
            self._tenants[ticket.tenant] = tenant
        tenant.waiters[waiter] = None
        self._count(ticket, tenant, 1)
        return waiter

    def remove(self, waiter: Waiter, served_tokens: int = 0) -> None:
        ticket, tenant = waiter.ticket, self._tenants[waiter.ticket.tenant]
        if served_tokens:
            self._level = max(self._level, tenant.served)
            tenant.served += served_tokens / ticket.weight
        self.set_aside(waiter)
        del self._waiters[ticket.id], tenant.waiters[waiter]
        self._count(ticket, tenant, -1)
        if not tenant.waiters:
            del self._tenants[ticket.tenant]
            self._remember(ticket.tenant, tenant.served)

    def count_output(self, tenant_name: str, tokens: int, weight: float) -> None:
        if tenant := self._tenants.get(tenant_name):
            tenant.served += tokens / weight
            self._update_turn(tenant)
        else:
            self._remember(tenant_name, self._recall(tenant_name) + tokens / weight)

    def standing(self, waiter: Waiter) -> tuple[int, float]:
        """Lower for a waiter whose tenant has the better claim to the next turn."""
        return waiter.ticket.priority, self._tenants[waiter.ticket.tenant].served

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

    def _count(self, ticket: Ticket, tenant: Tenant, sign: int) -> None:
        tokens = sign * ticket.prompt_tokens
        self.tokens += tokens
        if not ticket.accepted:
            self.bounded_requests += sign
            self.bounded_tokens += tokens
            tenant.bounded_requests += sign
            tenant.bounded_tokens += tokens

    def _recall(self, tenant_name: str) -> float:
        return max(self._served_of_absent.pop(tenant_name, 0.0), self._level)

    def _remember(self, tenant_name: str, served: float) -> None:
        self._served_of_absent[tenant_name] = served
        if len(self._served_of_absent) > TUNING.remembered_tenants:
            self._served_of_absent.popitem(last=False)

    def _update_turn(self, tenant: Tenant) -> None:
        if tenant.turn:
            self._turns.remove(tenant.turn)
            tenant.turn = None
        if tenant.line:
            fresh, priority, late = tenant.line[0][:3]
            tenant.turn = fresh, priority, late, tenant.served, tenant.number, tenant
            self._turns.add(tenant.turn)
