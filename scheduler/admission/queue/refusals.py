"""What a client is told when its request meets one of admission's bounds."""

import math

from scheduler.messages import Reason, Refusal, Ticket


def too_large(ticket: Ticket, kv_tokens: int) -> Refusal:
    message = (
        f"The prompt has {ticket.prompt_tokens:,} tokens, and the largest replica holds "
        f"{kv_tokens:,}, output included. Shorten the prompt."
    )
    return Refusal(ticket.id, ticket.gateway, Reason.TOO_LARGE, message)


def queue_full(ticket: Ticket, requests: int, tokens: int, oldest_wait_ms: float) -> Refusal:
    message = (
        f"The queue is full: its limits are {requests:,} requests and {tokens:,} prompt tokens."
    )
    return _retry_later(ticket, Reason.QUEUE_FULL, message, oldest_wait_ms)


def too_many_tenants(ticket: Ticket, tenants: int, oldest_wait_ms: float) -> Refusal:
    message = f"The queue has reached its limit of {tenants:,} tenants."
    return _retry_later(ticket, Reason.TOO_MANY_TENANTS, message, oldest_wait_ms)


def waited_too_long(ticket: Ticket, waited_ms: float) -> Refusal:
    message = f"No replica had room for this request in {waited_ms / 1000:.1f} s."
    return _retry_later(ticket, Reason.WAITED_TOO_LONG, message, waited_ms)


def no_seat(ticket: Ticket, waited_ms: float) -> Refusal:
    message = (
        "The caches are full of other sessions, and this one keeps its place in line for them. "
        "A streamed request would be kept waiting."
    )
    return _retry_later(ticket, Reason.WAITED_TOO_LONG, message, waited_ms)


def no_replica(ticket: Ticket, waited_ms: float) -> Refusal:
    message = f"No replica that can hold this request became ready in {waited_ms / 1000:.1f} s."
    return _retry_later(ticket, Reason.NO_REPLICA, message, waited_ms)


def no_speaker(ticket: Ticket, waited_ms: float) -> Refusal:
    message = f"No speaker could keep one more answer in real time for {waited_ms / 1000:.1f} s."
    return _retry_later(ticket, Reason.WAITED_TOO_LONG, message, waited_ms)


def too_long_to_speak(ticket: Ticket, most_tokens: int) -> Refusal:
    message = (
        f"The prompt has {ticket.prompt_tokens:,} tokens, and a speaker holds {most_tokens:,}. "
        "Shorten the prompt, or ask for text."
    )
    return Refusal(ticket.id, ticket.gateway, Reason.TOO_LARGE, message)


def over_quota(ticket: Ticket, per_minute: int, left: int, wait_ms: float) -> Refusal:
    limit = f"this key's limit of {per_minute:,} tokens a minute (tokens_per_minute)"
    if ticket.quota_tokens > per_minute:
        message = (
            f"The request has {ticket.quota_tokens:,} prompt tokens, which is over {limit}. "
            "Send fewer in one request, or have the limit raised."
        )
        return Refusal(ticket.id, ticket.gateway, Reason.TOO_LARGE, message, quota_left=left)
    wait_s = math.ceil(wait_ms / 1000)
    message = f"The request would exceed {limit}. Try again in {wait_s} s."
    return Refusal(ticket.id, ticket.gateway, Reason.RATE_LIMITED, message, wait_s, left)


def _retry_later(ticket: Ticket, reason: Reason, message: str, waited_ms: float) -> Refusal:
    # The longer a queue has stood, the longer it is likely to stand.
    retry_after_s = min(max(math.ceil(waited_ms / 4000), 1), 60)
    return Refusal(ticket.id, ticket.gateway, reason, f"{message} Try again later.", retry_after_s)
