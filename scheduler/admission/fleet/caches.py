"""What each rank has of a prompt: in either tier, on its device, and in use there."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from scheduler.admission.fleet.forecast import Charge
from scheduler.admission.fleet.in_flight import InFlight
from scheduler.admission.fleet.ledger import Rank, Reuse
from scheduler.admission.fleet.prefix_index import Match, PrefixIndex
from scheduler.messages import Ticket
from scheduler.prefix_keys import common_spans

ANY_RANK = -1
# Prompts that share a prefix come in bursts, so only a rank's last few charges are compared.
CHARGES_COMPARED = 3


class Matches(NamedTuple):
    cached: list[Match]
    on_device: list[Match]
    in_use: list[Match]


class Caches:
    """Holds an index for each kind of key that ranks report."""

    def __init__(self, keys_per_rank: int, span_tokens: int) -> None:
        self._span_tokens = span_tokens
        self._indexes = [PrefixIndex(keys_per_rank) for _ in Matches._fields]
        self._cached, self._on_device, self._in_use = self._indexes
        self._in_flight = InFlight(self._cached, span_tokens)

    def matches(self, ticket: Ticket) -> Matches:
        keys = ticket.prefix_keys
        if not (cached := self._cached.matches(keys)):
            return Matches(cached, [], [])
        return Matches(cached, self._on_device.matches(keys), self._in_use.matches(keys))

    def most_cached(self, ticket: Ticket, matches: Matches | None = None) -> int:
        """The most of a prompt that any one rank has."""
        cached = matches.cached if matches else self._cached.matches(ticket.prefix_keys)
        return self._tokens(ticket, cached, ANY_RANK) or ticket.cached_tokens

    def reuse(self, ticket: Ticket, matches: Matches, rank: Rank) -> Reuse:
        if not (cached := self._tokens(ticket, matches.cached, rank.bit)):
            return Reuse(ticket.cached_tokens)
        in_use = self._tokens(ticket, matches.in_use, rank.bit)
        charges = rank.best_effort_charges if ticket.best_effort else rank.charges
        spans = in_use // self._span_tokens
        for charge in islice(reversed(charges.values()), CHARGES_COMPARED):
            spans = common_spans(ticket.prefix_keys, charge.ticket.prefix_keys, spans)
        in_use = min(max(in_use, spans * self._span_tokens), cached)
        if not rank.report.shape.host_tokens:
            return Reuse(cached, in_use)
        on_device = max(self._tokens(ticket, matches.on_device, rank.bit), in_use)
        return Reuse(cached, in_use, max(cached - on_device, 0))

    def _tokens(self, ticket: Ticket, matches: Sequence[Match], bits: int) -> int:
        for spans, holders in matches:
            if holders & bits:
                # The last token is always computed, to have something to sample from.
                return min(spans * self._span_tokens, ticket.prompt_tokens - 1)
        return 0

    def report(self, rank: Rank, now_ms: float) -> None:
        """Takes in the keys of a rank's latest report."""
        report, bit = rank.report, rank.bit
        changes = report.prefixes, report.on_device, report.in_use
        for index, (added, evicted, _) in zip(self._indexes, changes, strict=True):
            if report.prefixes.whole:
                index.forget(bit)
            if added or evicted:
                index.update(bit, added, evicted)
        if report.shape.kv_layout and report.shape.kv_layout.has_checkpoints:
            self._cached.holds_checkpoints(bit)
            self._on_device.holds_checkpoints(bit)
        self._in_flight.settle(rank, now_ms)

    def charge(self, rank: Rank, charge: Charge) -> None:
        self._in_flight.add(rank, charge)

    def refund(self, rank: Rank, ticket_id: str) -> None:
        self._in_flight.cancel(rank, ticket_id)

    def forget(self, rank: Rank) -> None:
        for index in self._indexes:
            index.forget(rank.bit)
        self._in_flight.forget(rank)
