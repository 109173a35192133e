"""Puts the prompts in flight into the prefix index, so that their followers go the same way."""

from collections import OrderedDict

from scheduler.admission.fleet.forecast import Charge
from scheduler.admission.fleet.ledger import Replica
from scheduler.admission.fleet.prefix_index import PrefixIndex


class InFlight:
    """Holds, for each replica, the keys that each prompt placed there should add, and by when."""

    def __init__(self, index: PrefixIndex, span_tokens: int) -> None:
        self._index = index
        self._span_tokens = span_tokens
        self._open: dict[Replica, OrderedDict[str, tuple[float, list[int]]]] = {}

    def add(self, replica: Replica, charge: Charge) -> None:
        ticket, report, keys = charge.ticket, replica.report, charge.ticket.prefix_keys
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
        if new := self._index.promise(replica.bit, keys[first : last + 1]):
            self._open.setdefault(replica, OrderedDict())[ticket.id] = until_ms, new

    def cancel(self, replica: Replica, ticket_id: str) -> None:
        if (promises := self._open.get(replica)) and ticket_id in promises:
            self._index.retract(replica.bit, promises.pop(ticket_id)[1])

    def settle(self, replica: Replica, now_ms: float) -> None:
        """After a report, retracts what is overdue. With no prefill left, that is everything."""
        if not (promises := self._open.get(replica)):
            return
        load = replica.report.best_effort
        if not (
            replica.backlog_tokens or replica.best_effort_charges or (load and load.backlog_ms)
        ):
            now_ms = float("inf")
        while promises and next(iter(promises.values()))[0] <= now_ms:
            self._index.retract(replica.bit, promises.popitem(last=False)[1][1])

    def forget(self, replica: Replica) -> None:
        self._open.pop(replica, None)
