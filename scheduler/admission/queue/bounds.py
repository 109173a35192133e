"""The bounds on the queue: how much it holds, and how long a request stays in it."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

from scheduler.admission.fleet.pools import Fleet
from scheduler.admission.queue import refusals
from scheduler.admission.queue.shares import Shares, Tenant, Waiter
from scheduler.messages import Refusal, Ticket


@dataclass(frozen=True, slots=True)
class QueueLimits:
    queued_requests: int = 100_000
    queued_tokens: int = 200_000_000
    tenants: int = 10_000
    """The most tenants with requests in the queue at one time."""
    wait_ms: float | None = None
    """The longest stay in the queue. None derives it from the devices' speed."""
    prefix_keys: int = 500_000
    """The most keys that an index holds for one rank: 1 TB of cache, at 16 kB a token."""


def make_room(ticket: Ticket, queue: Shares, limits: QueueLimits, now_ms: float) -> list[Refusal]:
    """Refuses either the new ticket alone, or the waiters that must give way for it to fit."""
    tenants = len(queue.tenants) + (ticket.tenant not in queue.tenants)
    if tenants > limits.tenants:
        return [refusals.too_many_tenants(ticket, limits.tenants, queue.longest_wait_ms(now_ms))]
    requests = queue.bounded_requests + 1
    tokens = queue.bounded_tokens + ticket.prompt_tokens
    if requests <= limits.queued_requests and (tokens <= limits.queued_tokens or requests == 1):
        return []

    victims: dict[Waiter, None] = {}
    room = (
        _push_out(ticket, queue, limit, size, use, victims)
        for limit, size, use in (
            (limits.queued_tokens, attrgetter("prompt_tokens"), attrgetter("bounded_tokens")),
            (limits.queued_requests, lambda _: 1, attrgetter("bounded_requests")),
        )
    )
    losers = [victim.ticket for victim in victims] if all(room) else [ticket]
    waited_ms = queue.longest_wait_ms(now_ms)
    return [
        refusals.queue_full(loser, limits.queued_requests, limits.queued_tokens, waited_ms)
        for loser in losers
    ]


def _push_out(
    ticket: Ticket,
    queue: Shares,
    limit: int,
    size: Callable[[Ticket], int],
    use: Callable[[Shares | Tenant], int],
    victims: dict[Waiter, None],
) -> bool:
    """Adds to `victims` until the ticket fits one of the limits, and says whether it then does.

    Only a tenant within an even share of that limit pushes out, and only those that have more.
    """
    excess = use(queue) + size(ticket) - limit - sum([size(victim.ticket) for victim in victims])
    if excess <= 0:
        return True
    own = queue.tenants.get(ticket.tenant)
    own_use = size(ticket) + (use(own) if own else 0)
    if own_use > limit / (len(queue.tenants) + (own is None)):
        return False
    uses = {name: use(tenant) for name, tenant in queue.tenants.items() if use(tenant) > own_use}
    for victim in victims:
        if victim.ticket.tenant in uses:
            uses[victim.ticket.tenant] -= size(victim.ticket)
    lines = {name: queue.tenants[name].last_first() for name in uses}
    while excess > 0 and uses and uses[largest := max(uses, key=uses.__getitem__)] > own_use:
        if (waiter := next(lines[largest], None)) is None:
            del uses[largest]
        elif not (waiter.ticket.resumed or waiter.ticket.accepted or waiter in victims):
            victims[waiter] = None
            uses[largest] -= size(waiter.ticket)
            excess -= size(waiter.ticket)
    return excess <= 0


def usual_wait_ms(fleet: Fleet, limits: QueueLimits) -> float:
    """The least that any request may wait before it is refused."""
    if limits.wait_ms is not None:
        return limits.wait_ms
    if not fleet.pools:
        return fleet.tuning.outage_wait_ms
    return fleet.tuning.wait_gaps * fleet.usual_gap_ms


def wait_limit_ms(waiter: Waiter, fleet: Fleet, limits: QueueLimits) -> float:
    """How long after its arrival a waiting request is refused."""
    limit_ms = usual_wait_ms(fleet, limits)
    if limits.wait_ms is not None:
        return limit_ms
    ticket, pool = waiter.ticket, fleet.pool_for(waiter.ticket)
    targets = fleet.targets.of(ticket.service_class)
    if pool is None:
        return max(limit_ms, 2 * targets.ttft_ms, fleet.tuning.outage_wait_ms)
    limit_ms = max(limit_ms, 2 * targets.first_token_ms(pool.fastest, ticket.prompt_tokens))
    if 2 * ticket.prompt_tokens >= pool.most_kv_tokens:
        # It needs a replica almost to itself, whose streams must end first.
        limit_ms = max(limit_ms, fleet.tuning.outage_wait_ms)
    # A request that sat out an outage should not be refused just as the outage ends.
    since_ms = fleet.serving_since_ms
    if ticket.speech:
        since_ms = max(since_ms, fleet.speakers.serving_since_ms)
    return limit_ms + min(max(since_ms - waiter.arrived_ms, 0), fleet.tuning.outage_wait_ms)
