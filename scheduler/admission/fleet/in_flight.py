"""Puts the prompts in flight into the prefix index, so that their followers go the same way."""

from collections import OrderedDict

from scheduler.admission.fleet.forecast import Charge
from scheduler.admission.fleet.ledger import Rank
from scheduler.admission.fleet.prefix_index import PrefixIndex


class InFlight:
    """Holds, for each rank, the keys that each prompt placed there should add, and by when."""

    def __init__(self, index: PrefixIndex, span_tokens: int) -> None:
        self._index = index
        self._span_tokens = span_tokens
        self._open: dict[Rank, OrderedDict[str, tuple[float, list[int]]]] = {}

    def add(self, rank: Rank, charge: Charge) -> None:
        ticket, report, keys = charge.ticket, rank.report, charge.ticket.prefix_keys
        if not keys or not report.shape.caches_prefixes:
            return
        cached_tokens = ticket.prompt_tokens - charge.new_tokens
        until_ms = max(charge.due_ms, charge.expires_ms + charge.work_ms)
        first, last = cached_tokens // self._span_tokens, len(keys) - 1
        if report.shape.kv_layout and report.shape.kv_layout.has_checkpoints:
            # Such a cache is sure of only one checkpoint: at the last block edge in the prompt.
            edge = report.shape.kv_layout.chunk_alignment or report.shape.block_size
            checkpoint = (ticket.prompt_tokens - 1) // edge * edge
            first = last = min(checkpoint // self._span_tokens, last)
        if new := self._index.promise(rank.bit, keys[first : last + 1]):
            self._open.setdefault(rank, OrderedDict())[ticket.id] = until_ms, new

    def cancel(self, rank: Rank, ticket_id: str) -> None:
        if (promises := self._open.get(rank)) and ticket_id in promises:
            self._index.retract(rank.bit, promises.pop(ticket_id)[1])

    def settle(self, rank: Rank, now_ms: float) -> None:
        """After a report, retracts what is overdue. With no prefill left, that is everything."""
        if not (promises := self._open.get(rank)):
            return
        load = rank.report.best_effort
        if not (rank.backlog_tokens or rank.best_effort_charges or (load and load.backlog_ms)):
            now_ms = float("inf")
        while promises and next(iter(promises.values()))[0] <= now_ms:
            self._index.retract(rank.bit, promises.popitem(last=False)[1][1])

    def forget(self, rank: Rank) -> None:
        self._open.pop(rank, None)
