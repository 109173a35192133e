"""The bounds on the queue: how much it holds, and how long a request stays in it."""

from dataclasses import dataclass

from scheduler.admission import refusals
from scheduler.admission.fleet import Fleet
from scheduler.admission.queue import Queue, Waiter
from scheduler.messages import Refusal, Ticket
from scheduler.targets import Targets
from scheduler.tuning import TUNING


@dataclass(frozen=True, slots=True)
class QueueLimits:
    queued_requests: int = 100_000
    queued_tokens: int = 200_000_000
    tenants: int = 10_000
    """The most tenants with requests in the queue at one time."""
    wait_ms: float | None = None
    """The longest stay in the queue. None derives it from the devices' speed."""
    prefix_keys: int = 100_000
    """The most keys that the prefix index holds for one replica."""


def make_room(ticket: Ticket, queue: Queue, limits: QueueLimits, now_ms: float) -> list[Refusal]:
    """Refuses whoever must give way for a new ticket to fit. The last may be the ticket itself.

    Only a waiter that is lined up is ever pushed out, so only the queue need hear of it.
    """
    if queue.tenants_with(ticket.tenant) > limits.tenants:
        return [refusals.too_many_tenants(ticket, limits.tenants, queue.longest_wait_ms(now_ms))]
    refused = []
    while len(queue) >= limits.queued_requests or (
        queue and queue.tokens + ticket.prompt_tokens > limits.queued_tokens
    ):
        victim, waited_ms = queue.pushed_out_by(ticket.tenant), queue.longest_wait_ms(now_ms)
        loser = victim.ticket if victim else ticket
        refused.append(
            refusals.queue_full(loser, limits.queued_requests, limits.queued_tokens, waited_ms)
        )
        if victim is None:
            break
        queue.remove(victim)
    return refused


def wait_limit_ms(waiter: Waiter, fleet: Fleet, limits: QueueLimits) -> float:
    """How long after its arrival a waiting request is refused."""
    if limits.wait_ms is not None:
        return limits.wait_ms
    if not fleet.pools:
        return TUNING.outage_wait_ms
    gap_ms = max(Targets().gap_for(pool.fastest) for pool in fleet.pools.values())
    # A request that sat out an outage should not be refused just as the outage ends.
    outage_ms = min(max(fleet.serving_since_ms - waiter.arrived_ms, 0), TUNING.outage_wait_ms)
    return outage_ms + TUNING.wait_gaps * gap_ms
