"""Holds each API key to its tokens and requests a minute, whichever gateways they come through."""

from collections.abc import Iterable
from dataclasses import dataclass

from scheduler.admission.queue import refusals
from scheduler.messages import Allowance, Debt, Quota, Refusal, Ticket

MINUTE_MS = 60_000


@dataclass(slots=True)
class _Bucket:
    per_minute: int
    owed: float
    """The tokens that it was short of full at `at_ms`."""
    at_ms: float

    def add(self, tokens: float) -> None:
        self.owed = max(self.owed + tokens, 0)


class Quotas:
    """Holds a token bucket for each key that has a quota. A full one holds a minute's tokens.

    A request's prompts are taken together, before the first of them is queued. They are given back
    unless its gateway says that it has sent the request to a worker, so a request that has to ask
    again pays once. Output is paid for as it is written, and may leave the key in debt, since a
    stream is never cut off. The key then waits until the debt is made up, or its limit is raised.
    """

    def __init__(self) -> None:
        self._buckets: dict[str, _Bucket] = {}
        self._refundable: dict[str, Ticket] = {}

    def left(self, quota: Quota | None, now_ms: float) -> int | None:
        if quota is None:
            return None
        return max(int(quota.per_minute - self._bucket(quota, now_ms).owed), 0)

    def check(self, ticket: Ticket, now_ms: float) -> Refusal | None:
        if (quota := ticket.quota) is None:
            return None
        limit = quota.per_minute
        short = self._under_limit(quota, now_ms).owed + ticket.quota_tokens - limit
        if short <= 0:
            return None
        left = self.left(quota, now_ms) or 0
        return refusals.over_quota(ticket, limit, left, MINUTE_MS * short / limit)

    def count_request(self, quota: Quota, now_ms: float) -> Allowance:
        """For a quota of requests, each of which takes one from the bucket for good."""
        bucket = self._under_limit(quota, now_ms)
        if (short := bucket.owed + 1 - quota.per_minute) > 0:
            return Allowance(MINUTE_MS * short / quota.per_minute, 0)
        bucket.add(1)
        return Allowance(0, int(-short))

    def take(self, ticket: Ticket, now_ms: float) -> None:
        """Takes a request's prompts, until `spend` names the ticket or it is refunded."""
        if ticket.quota is not None and ticket.quota_tokens:
            self.pay(ticket, now_ms)
            self._refundable[ticket.id] = ticket

    def pay(self, ticket: Ticket, now_ms: float) -> None:
        """Takes a request's prompts for good."""
        if ticket.quota is not None:
            self._under_limit(ticket.quota, now_ms).add(ticket.quota_tokens)

    def spend(self, quota: Quota | None, tokens: int, now_ms: float, ticket_id: str = "") -> None:
        """Takes tokens for good, unless that ticket has taken them. Below zero, gives them back."""
        if quota is not None and self._refundable.pop(ticket_id, None) is None:
            self._bucket(quota, now_ms).add(tokens)

    def refund(self, ticket: Ticket) -> None:
        self.cancel(ticket.id)

    def cancel(self, ticket_id: str) -> None:
        if (ticket := self._refundable.pop(ticket_id, None)) and ticket.quota is not None:
            self._buckets[ticket.quota.key].add(-ticket.quota_tokens)

    def drop_gateway(self, gateway: str) -> None:
        for ticket in [t for t in self._refundable.values() if t.gateway == gateway]:
            self.cancel(ticket.id)

    def debts(self, now_ms: float) -> list[Debt]:
        quotas = [Quota(key, bucket.per_minute) for key, bucket in self._buckets.items()]
        return [Debt(q, owed) for q in quotas if (owed := round(self._bucket(q, now_ms).owed))]

    def recall(self, debts: Iterable[Debt], now_ms: float) -> None:
        """Takes what one gateway has seen spent, which may be counted here already."""
        for quota, tokens in debts:
            bucket = self._bucket(quota, now_ms)
            if bucket.per_minute > quota.per_minute:
                tokens = min(tokens, quota.per_minute)
            bucket.owed = max(bucket.owed, tokens)

    def _under_limit(self, quota: Quota, now_ms: float) -> _Bucket:
        """Only a new request sets the limit, since a stream under way carries the one it had."""
        bucket = self._bucket(quota, now_ms)
        if quota.per_minute > bucket.per_minute:
            bucket.owed = min(bucket.owed, bucket.per_minute)
        bucket.per_minute = quota.per_minute
        return bucket

    def _bucket(self, quota: Quota, now_ms: float) -> _Bucket:
        if (bucket := self._buckets.get(quota.key)) is None:
            bucket = self._buckets[quota.key] = _Bucket(quota.per_minute, 0, now_ms)
        bucket.add((bucket.at_ms - now_ms) * bucket.per_minute / MINUTE_MS)
        bucket.at_ms = now_ms
        return bucket
