"""Tracks which prefix keys are in this engine's KV cache, for its reports to admission."""

from collections import Counter
from collections.abc import Sequence

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import make_block_hash_with_group_id
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.request import Request

from actors.messages import SPAN_TOKENS
from scheduler.worker.reports import Reporter


class HeldPrefixes:
    """A prefix key counts as held while the KV block with the last of its tokens is cached.

    vLLM evicts a prompt's blocks from the end, so the earlier blocks are then cached too.
    """

    def __init__(self, cache: KVCacheManager, reporter: Reporter) -> None:
        self._pool = cache.block_pool
        self._reporter = reporter
        self._keys: dict[bytes, set[int]] = {}
        # How many cached blocks hold each key. There can be several, because a block may run past
        # the key's last token, into text that differs between prompts.
        self._holders: Counter[int] = Counter()
        managers = cache.coordinator.single_type_managers
        full_attention = [m for m in managers if isinstance(m, FullAttentionManager)]
        self._manager = (full_attention or managers)[0]

        # Relies on the pool passing every hash that it drops to this method.
        announce = self._pool._emit_block_removed_events

        def removed(block_hashes: list[bytes]) -> None:
            announce(block_hashes)
            self._removed(block_hashes)

        self._pool._emit_block_removed_events = removed

    def computed(self, request: Request, keys: Sequence[int], start: int, end: int) -> None:
        """Reports the keys of a request's tokens from `start` to `end` that are now cached."""
        block_size, hashed_size = self._manager.block_size, self._pool.hash_block_size
        start, end = start - start % block_size, end - end % block_size
        held = []
        for span in range(start // SPAN_TOKENS, min(end // SPAN_TOKENS, len(keys))):
            block_end = -(-(span + 1) * SPAN_TOKENS // block_size) * block_size
            if block_end // hashed_size > len(request.block_hashes):
                break
            block_hash = make_block_hash_with_group_id(
                request.block_hashes[block_end // hashed_size - 1], self._manager.kv_cache_group_id
            )
            if self._is_cached(block_hash) and keys[span] not in self._keys.get(block_hash, ()):
                self._keys.setdefault(block_hash, set()).add(keys[span])
                self._holders[keys[span]] += 1
                held.append(keys[span])
        self._reporter.cached(held)

    def _removed(self, block_hashes: list[bytes]) -> None:
        for block_hash in block_hashes:
            if block_hash in self._keys and not self._is_cached(block_hash):
                for key in self._keys.pop(block_hash):
                    self._holders[key] -= 1
                    if not self._holders[key]:
                        del self._holders[key]
                        self._reporter.evicted([key])

    def _is_cached(self, block_hash: bytes) -> bool:
        return self._pool.cached_block_hash_to_block.get_one_block(block_hash) is not None
