"""Tracks which prefix keys are in this engine's KV cache, for its reports to admission."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import make_block_hash_with_group_id
from vllm.v1.core.single_type_kv_cache_manager import MambaManager, SingleTypeKVCacheManager
from vllm.v1.request import Request

from actors.common.messages import SPAN_TOKENS
from actors.engine.core.layout import releases_blocks
from scheduler.worker.held_keys import HeldKeys


class _Hit(NamedTuple):
    """A prefix key, and the hashes of the cached blocks that it stands for."""

    key: int
    block_hashes: tuple[bytes, ...]


class HeldPrefixes:
    """Holds each reported key with the blocks that it rests on, and withdraws it when one goes.

    With full attention alone, a key rests on the block with the last of its tokens. vLLM evicts a
    prompt's blocks from the end, so the earlier blocks are then cached too.

    With windows or Mamba states, a key rests on a checkpoint within its span: a length at which
    every group has what it needs to resume. Any prompt that has the key gets at least that hit.
    """

    def __init__(self, cache: KVCacheManager, reported: HeldKeys) -> None:
        self._pool = cache.block_pool
        self._reported = reported
        self._alignment: int = cache.coordinator.scheduler_block_size
        managers = cache.coordinator.single_type_managers
        self._managers = [m for m in managers if m.prefix_cacheable(m.manager_config)]
        self._has_checkpoints = any(map(releases_blocks, managers))
        self._hits: dict[bytes, set[_Hit]] = {}
        # How many hits each key has. There can be several, because a block may run past the key's
        # last token, into text that differs between prompts.
        self._holders: Counter[int] = Counter()
        self._one_hit_a_key = not (self._has_checkpoints or SPAN_TOKENS % self._alignment)
        self._watch_evictions()
        for manager in self._managers:
            if releases_blocks(manager) and not isinstance(manager, MambaManager):
                self._keep_windows_at_keys(manager)

    def computed(self, request: Request, keys: Sequence[int], start: int, end: int) -> None:
        """Reports the keys of a request's tokens from `start` to `end` that are now cached."""
        hashed_tokens = len(request.block_hashes) * self._pool.hash_block_size
        first_span = (start - start % self._alignment) // SPAN_TOKENS
        held = []
        for span in range(first_span, min(end // SPAN_TOKENS + 1, len(keys))):
            if self._one_hit_a_key and keys[span] in self._holders:
                continue
            length = self._hit_length(span)
            if not 0 < length <= min(end, hashed_tokens) or length < span * SPAN_TOKENS:
                continue
            if block_hashes := self._cached_blocks(request, length):
                self._add(_Hit(keys[span], block_hashes))
                held.append(keys[span])
        self._reported.computed(held)

    def _hit_length(self, span: int) -> int:
        """The length of the hit that the key of this span, counted from 0, stands for."""
        span_end, alignment = (span + 1) * SPAN_TOKENS, self._alignment
        if not self._has_checkpoints:
            return -(-span_end // alignment) * alignment
        # A prompt may end with this span, and its last token is always computed. A drafter's block
        # hashes also cover the tokens that it reads ahead.
        spare_tokens: int = max(self._pool.num_hash_lookahead_tokens, 1)
        return (span_end - spare_tokens) // alignment * alignment

    def _cached_blocks(self, request: Request, length: int) -> tuple[bytes, ...]:
        """The hashes that a hit of this length needs, or none if any of them is not cached."""
        found = []
        for block_hash in self._needed_blocks(request, length):
            if not self._is_cached(block_hash):
                return ()
            found.append(block_hash)
        return tuple(found)

    def _needed_blocks(self, request: Request, length: int) -> Iterator[bytes]:
        for manager in self._managers:
            releases = releases_blocks(manager)
            skipped = manager.get_num_skipped_tokens(length) if releases else length - 1
            for block_end in range(length, skipped, -manager.block_size):
                block_hash = request.block_hashes[block_end // self._pool.hash_block_size - 1]
                yield make_block_hash_with_group_id(block_hash, manager.kv_cache_group_id)

    def _add(self, hit: _Hit) -> None:
        if hit not in self._hits.get(hit.block_hashes[0], ()):
            self._holders[hit.key] += 1
            for block_hash in hit.block_hashes:
                self._hits.setdefault(block_hash, set()).add(hit)

    def _remove(self, hit: _Hit) -> None:
        for block_hash in hit.block_hashes:
            self._hits[block_hash].remove(hit)
            if not self._hits[block_hash]:
                del self._hits[block_hash]
        self._holders[hit.key] -= 1
        if not self._holders[hit.key]:
            del self._holders[hit.key]
            self._reported.evicted([hit.key])

    def _is_cached(self, block_hash: bytes) -> bool:
        return self._pool.cached_block_hash_to_block.get_one_block(block_hash) is not None

    def _watch_evictions(self) -> None:
        # Relies on the pool passing every hash that it drops to this method.
        announce = self._pool._emit_block_removed_events

        def removed(block_hashes: list[bytes]) -> None:
            announce(block_hashes)
            for block_hash in block_hashes:
                if block_hash in self._hits and not self._is_cached(block_hash):
                    for hit in list(self._hits[block_hash]):
                        self._remove(hit)

        self._pool._emit_block_removed_events = removed

    def _keep_windows_at_keys(self, manager: SingleTypeKVCacheManager) -> None:
        """Has a window group also cache the window of the last key before each of its checkpoints.

        vLLM caches a window where a prompt ends, and where it parts from an earlier prompt. Those
        places are past the last key that the prompts share, so admission could never find them.
        The two windows overlap in all but one span. Relies on `replay_boundaries` being the lengths
        whose windows `cache_blocks` keeps.
        """
        cache_blocks = manager.cache_blocks

        def with_keys(
            request: Request, *args: Any, replay_boundaries: Sequence[int], **kwargs: Any
        ) -> None:
            ends = request.num_prompt_tokens, request.shared_prefix_boundary
            at_keys = [self._hit_length(n // SPAN_TOKENS - 1) for n in ends if n >= SPAN_TOKENS]
            cache_blocks(request, *args, replay_boundaries=[*replay_boundaries, *at_keys], **kwargs)

        manager.cache_blocks = with_keys
