"""Finds a waiter's cheapest offer, at a cost that stays flat as the fleet grows."""

from collections.abc import Mapping, Sequence
from itertools import islice
from operator import attrgetter

from scheduler.admission.fleet.ledger import Rank
from scheduler.admission.fleet.pools import Fleet, Pool
from scheduler.admission.fleet.prefix_index import Match
from scheduler.admission.placement.offers import Ask, Offer, offer
from scheduler.admission.queue.shares import Waiter

Holds = Mapping[Rank, Sequence[Offer]]


def cheapest(
    waiter: Waiter, fleet: Fleet, pool: Pool, holds: Holds, others: int, now_ms: float
) -> Offer:
    """At least one rank of the pool must be large enough. `others` are waiting too."""
    ticket, tuning, ranks = waiter.ticket, fleet.tuning, pool.ranks
    if ticket.prompt_tokens >= pool.least_kv_tokens:
        ranks = [rank for rank in ranks if ticket.prompt_tokens < rank.kv_tokens]
    matches = fleet.caches.matches(ticket)
    context = range(0)
    if waiter.session and waiter.is_a_turn:
        context = range(waiter.session.system_tokens, fleet.caches.most_cached(ticket, matches))
    stream_ms = tuning.stream_tokens * pool.fastest.prefill_token_ms
    ask = Ask(waiter, now_ms, tuning.gap_price / pool.usual_gap_ms, stream_ms, context, others)
    if len(ranks) > tuning.weigh_all_up_to:
        ranks = _shortlist(ask, ranks, matches.cached, tuning.weighed_of_a_kind)
    reuse = fleet.caches.reuse
    return min([offer(ask, r, reuse(ticket, matches, r), holds.get(r, ())) for r in ranks])


def _shortlist(ask: Ask, ranks: list[Rank], matches: list[Match], few: int) -> list[Rank]:
    """The lightest few, the lightest few that suit the waiter in each way, and one in rotation."""
    ticket = ask.waiter.ticket
    by_load = sorted(ranks, key=attrgetter("load_ms"))
    chosen, rest = by_load[:few], by_load[few:]
    if matches:
        chosen += islice((r for r in by_load if r.bit & matches[0].holders), few)
    if ticket.adapter:
        chosen += islice((r for r in by_load if ticket.adapter in r.adapters_in_use), few)
        chosen += islice((r for r in by_load if len(r.adapters_in_use) < r.adapter_slots), few)
    # The rotation moves on with time too, so that a waiter which is held sees every rank.
    chosen.append(rest[(ask.waiter.number + int(ask.now_ms)) % len(rest)])
    return [*dict.fromkeys(chosen)]
