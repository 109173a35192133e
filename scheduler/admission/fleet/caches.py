"""What each replica has of a prompt: in either tier, on its device, and in use there."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from scheduler.admission.fleet.forecast import Charge
from scheduler.admission.fleet.in_flight import InFlight
from scheduler.admission.fleet.ledger import Replica, Reuse
from scheduler.admission.fleet.prefix_index import Match, PrefixIndex
from scheduler.messages import Ticket
from scheduler.prefix_keys import common_spans

ANY_REPLICA = -1
# Prompts that share a prefix come in bursts, so only a replica's last few charges are compared.
CHARGES_COMPARED = 3


class Matches(NamedTuple):
    cached: list[Match]
    on_device: list[Match]
    in_use: list[Match]


class Caches:
    """Holds an index for each kind of key that replicas report."""

    def __init__(self, keys_per_replica: int, span_tokens: int) -> None:
        self._span_tokens = span_tokens
        self._indexes = [PrefixIndex(keys_per_replica) for _ in Matches._fields]
        self._cached, self._on_device, self._in_use = self._indexes
        self._in_flight = InFlight(self._cached, span_tokens)

    def matches(self, ticket: Ticket) -> Matches:
        keys = ticket.prefix_keys
        if not (cached := self._cached.matches(keys)):
            return Matches(cached, [], [])
        return Matches(cached, self._on_device.matches(keys), self._in_use.matches(keys))

    def most_cached(self, ticket: Ticket, matches: Matches | None = None) -> int:
        """The most of a prompt that any one replica has."""
        cached = matches.cached if matches else self._cached.matches(ticket.prefix_keys)
        return self._tokens(ticket, cached, ANY_REPLICA) or ticket.cached_tokens

    def reuse(self, ticket: Ticket, matches: Matches, replica: Replica) -> Reuse:
        if not (cached := self._tokens(ticket, matches.cached, replica.bit)):
            return Reuse(ticket.cached_tokens)
        in_use = self._tokens(ticket, matches.in_use, replica.bit)
        charges = replica.best_effort_charges if ticket.best_effort else replica.charges
        spans = in_use // self._span_tokens
        for charge in islice(reversed(charges.values()), CHARGES_COMPARED):
            spans = common_spans(ticket.prefix_keys, charge.ticket.prefix_keys, spans)
        in_use = min(max(in_use, spans * self._span_tokens), cached)
        if not replica.report.shape.host_tokens:
            return Reuse(cached, in_use)
        on_device = max(self._tokens(ticket, matches.on_device, replica.bit), in_use)
        return Reuse(cached, in_use, max(cached - on_device, 0))

    def _tokens(self, ticket: Ticket, matches: Sequence[Match], bits: int) -> int:
        for spans, holders in matches:
            if holders & bits:
                # The last token is always computed, to have something to sample from.
                return min(spans * self._span_tokens, ticket.prompt_tokens - 1)
        return 0

    def report(self, replica: Replica, now_ms: float) -> None:
        """Takes in the keys of a replica's latest report."""
        report, bit = replica.report, replica.bit
        changes = report.prefixes, report.on_device, report.in_use
        for index, (added, evicted, _) in zip(self._indexes, changes, strict=True):
            if report.prefixes.whole:
                index.forget(bit)
            if added or evicted:
                index.update(bit, added, evicted)
        if report.shape.kv_layout and report.shape.kv_layout.has_checkpoints:
            self._cached.holds_checkpoints(bit)
            self._on_device.holds_checkpoints(bit)
        self._in_flight.settle(replica, now_ms)

    def charge(self, replica: Replica, charge: Charge) -> None:
        self._in_flight.add(replica, charge)

    def refund(self, replica: Replica, ticket_id: str) -> None:
        self._in_flight.cancel(replica, ticket_id)

    def forget(self, replica: Replica) -> None:
        for index in self._indexes:
            index.forget(replica.bit)
        self._in_flight.forget(replica)
