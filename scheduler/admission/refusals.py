"""The bounds on what admission holds, and what a client is told when it meets one."""

import math
from dataclasses import dataclass

from scheduler.messages import Reason, Refusal, Ticket

# A minute at the default target on a GPU, and about four on a CPU.
WAIT_GAPS = 1200
# Long enough for a replacement replica to load its model.
OUTAGE_WAIT_MS = 300_000.0


@dataclass(frozen=True, slots=True)
class QueueLimits:
    queued_requests: int = 100_000
    queued_tokens: int = 200_000_000
    tenants: int = 10_000
    """With requests in the queue at one time."""
    wait_ms: float | None = None
    """The longest stay in the queue. None suits it to the devices, and to their absence."""
    prefix_keys: int = 100_000
    """Per replica."""


def too_large(ticket: Ticket, kv_tokens: int) -> Refusal:
    message = (
        f"The prompt has {ticket.prompt_tokens:,} tokens, and the largest replica's KV cache holds "
        f"{kv_tokens:,}, output included. Shorten the prompt."
    )
    return Refusal(ticket.id, ticket.gateway, Reason.TOO_LARGE, message)


def queue_full(ticket: Ticket, limits: QueueLimits, oldest_wait_ms: float) -> Refusal:
    message = (
        f"The queue is full: its limits are {limits.queued_requests:,} requests and "
        f"{limits.queued_tokens:,} prompt tokens."
    )
    return _for_now(ticket, Reason.QUEUE_FULL, message, oldest_wait_ms)


def too_many_tenants(ticket: Ticket, limits: QueueLimits, oldest_wait_ms: float) -> Refusal:
    message = f"The queue has reached its limit of {limits.tenants:,} tenants."
    return _for_now(ticket, Reason.TOO_MANY_TENANTS, message, oldest_wait_ms)


def waited_too_long(ticket: Ticket, waited_ms: float) -> Refusal:
    message = f"No replica had room for this request in {waited_ms / 1000:.1f} s."
    return _for_now(ticket, Reason.WAITED_TOO_LONG, message, waited_ms)


def no_replica(ticket: Ticket, waited_ms: float) -> Refusal:
    message = f"No replica of this model became ready in {waited_ms / 1000:.1f} s."
    return _for_now(ticket, Reason.NO_REPLICA, message, waited_ms)


def _for_now(ticket: Ticket, reason: Reason, message: str, waited_ms: float) -> Refusal:
    # The longer a queue has stood, the longer it is likely to stand.
    retry_after_s = min(max(math.ceil(waited_ms / 4000), 1), 60)
    return Refusal(ticket.id, ticket.gateway, reason, f"{message} Try again later.", retry_after_s)
