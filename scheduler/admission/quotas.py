"""Holds each API key to its tokens a minute, whichever gateways its requests come through."""

from scheduler.admission import refusals
from scheduler.messages import Quota, Refusal, Ticket

MINUTE_MS = 60_000


class Quotas:
    """Holds a token bucket for each key that has a quota. A full one holds a minute's tokens.

    A prompt is paid for before it is queued. Output is paid for as it is written, and may leave the
    key in debt, since a stream is never cut off. The key then waits until the debt is made up.
    """

    def __init__(self) -> None:
        self._full_at_ms: dict[str, float] = {}

    def left(self, quota: Quota | None, now_ms: float) -> int | None:
        if quota is None:
            return None
        return max(int(quota.tokens_per_minute * (1 - self._owed_ms(quota, now_ms) / MINUTE_MS)), 0)

    def check(self, ticket: Ticket, now_ms: float) -> Refusal | None:
        if (quota := ticket.quota) is None:
            return None
        wait_ms = self._owed_ms(quota, now_ms) + _refill_ms(quota, ticket.quota_tokens) - MINUTE_MS
        if wait_ms <= 0:
            return None
        left = self.left(quota, now_ms) or 0
        return refusals.over_quota(ticket, quota.tokens_per_minute, left, wait_ms)

    def spend(self, quota: Quota | None, tokens: int, now_ms: float) -> None:
        if quota is not None:
            owed_ms = self._owed_ms(quota, now_ms) + _refill_ms(quota, tokens)
            self._full_at_ms[quota.key] = now_ms + owed_ms

    def refund(self, ticket: Ticket) -> None:
        """For a ticket that leaves the queue without a replica."""
        if ticket.quota is not None:
            self._full_at_ms[ticket.quota.key] -= _refill_ms(ticket.quota, ticket.quota_tokens)

    def _owed_ms(self, quota: Quota, now_ms: float) -> float:
        return max(self._full_at_ms.get(quota.key, now_ms) - now_ms, 0)


def _refill_ms(quota: Quota, tokens: int) -> float:
    return MINUTE_MS * tokens / quota.tokens_per_minute
