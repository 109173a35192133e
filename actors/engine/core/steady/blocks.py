"""Works out in which steps a decoding request needs the KV cache, so that the rest can skip it.

vLLM calls `allocate_slots` for every request in every step. For a decode, that call does something
only at the edge of a block: it takes a new block, caches a full one, or releases one that has left
a sliding window or holds an old Mamba state. This module relies on where those edges lie, and on
`_partial_hit_reqs` naming the requests that must copy a block before they write to it.
"""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    MambaManager,
    SingleTypeKVCacheManager,
    SlidingWindowManager,
)
from vllm.v1.request import Request

from scheduler.reservation import blocks_for

# Subclasses are not included, because each has edges of its own.
KNOWN_MANAGERS = (FullAttentionManager, SlidingWindowManager, MambaManager)

BlockIds = tuple[list[int], ...]
"""A request's new blocks in each KV cache group."""


class Leeway(NamedTuple):
    """How far a request can go without the KV cache."""

    slots: int
    """A step may end at this many tokens and need no new block."""
    next_edge: int
    """When the request has this many known tokens, a block may be due for caching or release."""


NO_LEEWAY = Leeway(0, 0)


class _Edge(NamedTuple):
    """Comes whenever a request's known tokens are `offset` more than a multiple of `period`."""

    period: int
    offset: int


class BlockVisits:
    """Holds each decoding request's leeway, as of its last visit to the KV cache.

    A step that vLLM schedules can only add to a request's true leeway, so the one held here stays
    safe until the request loses its blocks.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._cache = scheduler.kv_cache_manager
        self._lookahead: int = scheduler.num_lookahead_tokens
        self.leeway: dict[Request, Leeway] = {}
        self._managers = managers = self._cache.coordinator.single_type_managers
        self._windows = [m for m in managers if isinstance(m, SlidingWindowManager)]
        self._has_states: bool = scheduler.has_mamba_layers
        self._edges = {edge for manager in managers for edge in _edges_of(manager, scheduler)}
        self._tables: list[tuple[dict[str, list[object]], int, int]] = [
            (manager.req_to_blocks, manager.block_size, self._spare_slots(manager))
            for manager in managers
        ]
        # A group may need one block more than its tokens do, to copy a block that is shared.
        most_tokens = 1 + scheduler.num_spec_tokens
        self._most_new_blocks = sum(blocks_for(most_tokens, m.block_size) + 1 for m in managers)

    def have_room(self, batch: Sequence[Request], tokens: Sequence[int], due: list[int]) -> bool:
        """Whether the visits are sure to find their blocks, even if they release none."""
        free: int = self._cache.block_pool.get_num_free_blocks()
        if len(due) * self._most_new_blocks <= free:
            return True
        return sum(self._new_blocks(batch[index], tokens[index]) for index in due) <= free

    def visit(self, request: Request, tokens: int) -> BlockIds | None:
        """Does all that the request's next `tokens` need. Returns any new blocks."""
        leeway = self.leeway.get(request)
        if leeway is None or self._has_states:
            return self._visit_in_full(request, tokens)

        # These are the three things that `allocate_slots` does for attention, in its order.
        coordinator, name = self._cache.coordinator, request.request_id
        known, end = len(request._all_token_ids), request.num_computed_tokens + tokens
        (slots, next_edge), new_ids = leeway, None
        if known >= next_edge:
            for window in self._windows:
                window.remove_skipped_blocks(name, known - 1)
        if end > slots:
            wanted = min(end + self._lookahead, self._cache.max_model_len)
            new = [manager.allocate_new_blocks(name, wanted, end) for manager in self._managers]
            if any(new):
                new_ids = tuple([[block.block_id for block in group] for group in new])
            slots = self._slots(name)
        if known >= next_edge:
            coordinator.cache_blocks(request, known)
            next_edge = self._next_edge(known)
        self.leeway[request] = Leeway(slots, next_edge)
        return new_ids

    def forget(self, request: Request) -> None:
        """Makes the request visit in its next step, if it has one."""
        self.leeway.pop(request, None)

    def _visit_in_full(self, request: Request, tokens: int) -> BlockIds | None:
        blocks = self._cache.allocate_slots(request, tokens, num_lookahead_tokens=self._lookahead)
        known = len(request._all_token_ids)
        # The edges assume that only the newest token is unprocessed, which is not so while the
        # prompt's last chunk is in flight.
        if request.num_computed_tokens - request.num_in_flight_tokens == known - 1:
            self.leeway[request] = Leeway(self._slots(request.request_id), self._next_edge(known))
        new_ids: BlockIds | None = blocks.get_block_ids(allow_none=True)
        return new_ids

    def _slots(self, name: str) -> int:
        return min([len(table[name]) * size - spare for table, size, spare in self._tables])

    def _next_edge(self, known: int) -> int:
        distances = [period - (known - offset) % period for period, offset in self._edges]
        return known + min(distances) if distances else sys.maxsize

    def _new_blocks(self, request: Request, tokens: int) -> int:
        name, end = request.request_id, request.num_computed_tokens + tokens
        copies = sum(name in manager._partial_hit_reqs for manager in self._managers)
        return copies + sum(
            max(blocks_for(end + spare, size) - len(table[name]), 0)
            for table, size, spare in self._tables
        )

    def _spare_slots(self, manager: SingleTypeKVCacheManager) -> int:
        """The slots that a group keeps beyond a step's last token, for drafts."""
        if not isinstance(manager, MambaManager):
            return self._lookahead
        draft_states: int = manager.num_speculative_blocks * manager.block_size
        return draft_states if manager.prefix_caching else draft_states + self._lookahead


def _edges_of(manager: SingleTypeKVCacheManager, scheduler: Scheduler) -> list[_Edge]:
    size = manager.block_size
    # A block is cached once it is hashed. With EAGLE the hash takes in the token after the block,
    # whose arrival caches it, so that only a connector is left to be told.
    hash_lookahead = scheduler.num_hash_lookahead_tokens
    edges = [_Edge(size, hash_lookahead)] if scheduler.connector or not hash_lookahead else []
    if size != scheduler.block_size:
        edges.append(_Edge(scheduler.block_size, 0))  # Groups of unequal blocks cache together.
    # Blocks are released by the count of processed tokens, which is one less than the known ones.
    if isinstance(manager, SlidingWindowManager):
        edges.append(_Edge(size, (manager.num_retained_tokens + 1) % size))
    if isinstance(manager, MambaManager):
        edges += [_Edge(size, 1), _Edge(size, 2)]  # A state is complete, and then it is passed.
    return edges
