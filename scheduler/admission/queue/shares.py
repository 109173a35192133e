"""Who is waiting, by tenant, and how much each tenant has been served."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from scheduler.admission.fleet.sessions import Session
from scheduler.messages import Ticket

# Fair sharing remembers what this many tenants were served, after they leave the queue.
REMEMBERED_TENANTS = 10_000


class Lane(NamedTuple):
    """Waiters that can use the same ranks, and need the same adapter there."""

    best_effort: bool
    model: str
    adapter: int
    barred: int
    """The bits of the ranks that are too small for them, or out of their gateway's reach."""
    spoken: bool = False


NO_LANE = Lane(False, "", 0, 0)


@dataclass(slots=True, eq=False)
class Waiter:
    """A ticket in the queue."""

    ticket: Ticket
    arrived_ms: float
    number: int
    session: Session | None = None
    seat_wait_ms: float = 0.0
    """How long it waited for a seat, before `arrived_ms`."""
    lane: Lane = NO_LANE
    due_ms: float = math.inf
    """The deadline that plans aim at, which is `margin_ms` before the client's own."""
    margin_ms: float = 0.0
    late: bool = False
    """It cannot meet its deadline any more."""
    moved_up: bool = False
    """It is long overdue, and no longer yields to those that are on time."""
    aged: bool = False
    """It has used half its wait, and no longer yields even to a more urgent priority."""
    unserved_since_ms: float = math.inf
    """Since when it has had no rank to go to at all."""

    @property
    def is_a_turn(self) -> bool:
        return self.session is not None and self.session.established

    @property
    def insists(self) -> bool:
        """It goes as soon as there is room, and leaves it to the worker to find the time."""
        return (self.ticket.resumed or self.moved_up) and not self.ticket.best_effort

    @property
    def urgency(self) -> tuple[bool, bool, bool, int]:
        """What comes before lateness and shares in the order. Lower is more urgent."""
        ticket = self.ticket
        return ticket.best_effort, not ticket.resumed, not self.aged, ticket.priority

    @property
    def rank(self) -> tuple[tuple[bool, bool, bool, int], bool, float, int]:
        """Its place among its own tenant's waiters. The late go in order of arrival."""
        yields = self.late and not self.moved_up
        return self.urgency, yields, self.arrived_ms if self.late else self.due_ms, self.number


@dataclass(slots=True, eq=False)
class Tenant:
    served: float
    """The uncached prompt tokens and the output that it has had, divided by its weight."""
    number: int
    waiters: dict[Waiter, None] = field(default_factory=dict)
    bounded_requests: int = 0
    bounded_tokens: int = 0

    def last_first(self) -> Iterator[Waiter]:
        """Its waiters, beginning with the one whose turn would come last."""
        return iter(sorted(self.waiters, key=attrgetter("rank"), reverse=True))


class Shares:
    """Holds either the best-effort waiters or all the others, and their tenants.

    The two kinds are counted apart, so that a batch job can neither fill the queue for its tenant's
    other requests, nor use up their share.
    """

    def __init__(self) -> None:
        self.tenants: dict[str, Tenant] = {}
        self.tokens = 0
        self.bounded_requests = self.bounded_tokens = 0
        """What counts against the queue's limits. Gateways limit the accepted tickets."""
        self._waiters: OrderedDict[Waiter, None] = OrderedDict()
        # A tenant joins with at least as much `served` as the tenant that was served last, so that
        # staying away earns it no credit. It also keeps what it had beyond that.
        self._level = 0.0
        self._served_of_absent: OrderedDict[str, float] = OrderedDict()

    def __len__(self) -> int:
        return len(self._waiters)

    def __iter__(self) -> Iterator[Waiter]:
        """Oldest first."""
        return iter(self._waiters)

    def longest_wait_ms(self, now_ms: float) -> float:
        return next((now_ms - waiter.arrived_ms for waiter in self), 0.0)

    def add(self, waiter: Waiter) -> None:
        name = waiter.ticket.tenant
        if (tenant := self.tenants.get(name)) is None:
            tenant = self.tenants[name] = Tenant(self._recall(name), waiter.number)
        self._waiters[waiter] = tenant.waiters[waiter] = None
        self._count(waiter.ticket, tenant, 1)

    def remove(self, waiter: Waiter, served_tokens: int) -> None:
        ticket, tenant = waiter.ticket, self.tenants[waiter.ticket.tenant]
        if served_tokens:
            self._level = max(self._level, tenant.served)
            tenant.served += served_tokens / ticket.weight
        del self._waiters[waiter], tenant.waiters[waiter]
        self._count(ticket, tenant, -1)
        if not tenant.waiters:
            del self.tenants[ticket.tenant]
            self._remember(ticket.tenant, tenant.served)

    def count_output(self, tenant_name: str, tokens: int, weight: float) -> None:
        if tenant := self.tenants.get(tenant_name):
            tenant.served += tokens / weight
        else:
            self._remember(tenant_name, self._recall(tenant_name) + tokens / weight)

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
        if len(self._served_of_absent) > REMEMBERED_TENANTS:
            self._served_of_absent.popitem(last=False)
