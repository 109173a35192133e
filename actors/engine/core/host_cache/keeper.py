"""Shows `HostCache` an engine's requests, and makes the copies that it asks for.

With full attention alone, a context is copied only just before the device reuses its blocks. A
hybrid cache keeps vLLM's own way, which copies each prompt as it is computed: its states are gone
from the device too soon, and vLLM resumes it from only one tier at a time.

This relies on private names of `OffloadingConnectorScheduler`, and `test_host_cache.py` fails when
they change.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from vllm import SamplingParams
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.state import RequestOffloadState
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.store_triggers.base import (
    StoreJobSink,
    StoreTriggerHandler,
)
from vllm.v1.core.kv_cache_utils import BlockHash
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_offload.base import (
    GPULoadStoreSpec,
    OffloadKey,
    ReqContext,
    RequestOffloadingContext,
    StoreTrigger,
    get_offload_group_idx,
)
from vllm.v1.request import Request

from actors.common.messages import SPAN_TOKENS
from actors.engine.core.host_cache.connector import HostCacheConnector
from scheduler.messages import SessionHint
from scheduler.worker.held_keys import HeldKeys
from scheduler.worker.host_cache import Context, HostCache
from scheduler.worker.sizing import LOAD_BYTES_PER_MS


class _Text(NamedTuple):
    """What is kept of a request that has ended, until its context has been saved."""

    block_hashes: Sequence[BlockHash]
    prefix_keys: Sequence[int]


class HostKeeper(StoreTriggerHandler):
    """Holds the prefix keys that each chunk in the host cache stands for, and the copies under way.

    Unless the cache is hybrid, it takes the place of vLLM's own maker of copies.
    """

    trigger = StoreTrigger.ON_COMPUTE
    reported: HeldKeys
    prefix_keys_of: Callable[[str], Sequence[int]]
    """Of a request that the engine has."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._tier = tier = scheduler.connector.connector_scheduler
        super().__init__(tier.config, tier._events_tracker)
        self._chunks = tier.manager._policy
        self._chunks.keeper = self
        self._pool = scheduler.kv_cache_manager.block_pool
        self._groups = {group.group_idx: group for group in tier.config.kv_group_configs}
        self._whole = [g for g in self._groups.values() if not g.sliding_window_size_in_chunks]
        self._lazy = len(scheduler.kv_cache_config.kv_cache_groups) == len(self._whole) == 1
        if self._lazy:
            tier._store_handlers[self.trigger] = self
        # One window or state is enough to tell admission where a hybrid cache can resume.
        self._telling = min(self._groups.values(), key=lambda group: group in self._whole)
        self._block_size: int = scheduler.block_size
        self._policy: HostCache[OffloadKey] = HostCache(
            self._pool.num_gpu_blocks * self._block_size, self._lazy
        )
        self._texts: WeakKeyDictionary[Context[OffloadKey], _Text] = WeakKeyDictionary()
        self._prefix_keys: dict[OffloadKey, Sequence[int]] = {}
        self._copies: dict[str, Context[OffloadKey]] = {}
        self._saving: _Text | None = None
        self._saves = 0
        self.wanted_blocks = 0
        """What the prompts that could not start are waiting for."""

        chunks, chunk_bytes = self._chunks.cache_capacity, tier.manager.chunk_bytes
        per_token = sum(1 / group.tokens_per_chunk for group in self._whole or [self._telling])
        self.bytes, self.tokens = int(chunks * chunk_bytes), int(chunks / per_token)
        self.load_token_ms: float = (
            chunk_bytes * per_token / (LOAD_BYTES_PER_MS * tier.config.num_workers)
        )

    @classmethod
    def of(cls, scheduler: Scheduler) -> "HostKeeper | None":
        return cls(scheduler) if isinstance(scheduler.connector, HostCacheConnector) else None

    @property
    def unsaved_blocks(self) -> int:
        return self._policy.unsaved_tokens // self._block_size

    # From the scheduler

    def arrived(self, hint: SessionHint, now_ms: float) -> None:
        self._policy.returned(hint.session, now_ms)

    def began(self, request: Request, hint: SessionHint, cached_tokens: int) -> None:
        keys = self._keys(request, request.num_tokens)
        self._policy.began(request.request_id, keys, hint.session, cached_tokens)

    def ending(self, request: Request, hint: SessionHint, now_ms: float) -> None:
        """Call it before a request's blocks are freed, whether it has ended or is preempted."""
        id = request.request_id
        if not self._policy.is_running(id):
            return
        blocks, tokens = self._scheduler.kv_cache_manager.get_blocks(id).blocks[0], 0
        if self._lazy:
            # The blocks that it shares come first. vLLM reuses a partly filled one at once.
            full = min(request.num_computed_tokens // self._block_size, len(blocks))
            shared = bisect_left(blocks, True, hi=full, key=lambda block: block.ref_cnt == 1)
            tokens = (full - shared) * self._block_size
        keys = self._keys(request, request.num_computed_tokens)
        context = self._policy.ended(id, keys, hint, request.num_computed_tokens, tokens, now_ms)
        if tokens:
            self._texts[context] = _Text(request.block_hashes, self.prefix_keys_of(id))

    def _keys(self, request: Request, tokens: int) -> list[OffloadKey]:
        """In order: each chunk of full attention, and the last windows and states of its prompt."""
        state = self._tier._req_status[request.request_id]
        state.update_offload_keys()
        if self._lazy:
            return list(
                state.group_states[0].offload_keys[: tokens // self._whole[0].tokens_per_chunk]
            )
        prompt_end = min(tokens, request.num_prompt_tokens)
        starts = dict.fromkeys(self._groups, 0)
        for index, group in self._groups.items():
            if window := group.sliding_window_size_in_chunks:
                starts[index] = prompt_end - (window + 1) * group.tokens_per_chunk
        ends = state.req_context._offload_key_positions
        keys = (
            k for k, end in ends.items() if starts[get_offload_group_idx(k)] < end <= prompt_end
        )
        return sorted(keys, key=ends.__getitem__)

    # From vLLM's manager of chunks

    def stored(self, key: OffloadKey, request: ReqContext) -> None:
        self._policy.stored(key, request.req_id)
        if get_offload_group_idx(key) == self._telling.group_idx:
            end = request.get_offload_key_position(key)
            start = end - (self._telling.tokens_per_chunk if self._lazy else SPAN_TOKENS)
            keys = self._saving.prefix_keys if self._saving else self.prefix_keys_of(request.req_id)
            self._prefix_keys[key] = own = tuple(keys[start // SPAN_TOKENS : end // SPAN_TOKENS])
            self.reported.stored(own)

    def dropped(self, key: OffloadKey) -> None:
        self._policy.dropped(key)
        self.reported.dropped(self._prefix_keys.pop(key, ()))

    def victims(self, count: int, kept: set[OffloadKey]) -> Iterable[OffloadKey]:
        chunks = self._chunks.chunks
        return self._policy.victims(count, lambda key: not (chunks[key].ref_cnt or key in kept))

    # From vLLM's connector

    def build_store_jobs(
        self, step: SchedulerOutput, states: Mapping[str, RequestOffloadState], sink: StoreJobSink
    ) -> None:
        if not self._policy.unsaved_tokens:
            return
        freed = sum([len(blocks) for _, blocks in self._scheduler.deferred_frees])
        free_tokens = (self._pool.get_num_free_blocks() + freed) * self._block_size
        wanted_tokens, self.wanted_blocks = self.wanted_blocks * self._block_size, 0
        while saving := self._policy.next_to_save(free_tokens, wanted_tokens):
            context, missing = saving
            text = self._texts.pop(context)
            if not (missing and self._copy(context, set(missing), text, sink)):
                self._policy.saved(context)

    def _copy(
        self,
        context: Context[OffloadKey],
        missing: set[OffloadKey],
        text: _Text,
        sink: StoreJobSink,
    ) -> bool:
        """vLLM copies only for a request, so each copy gets one that is never scheduled."""
        self._saves += 1
        owner = Request(f"host-cache-{self._saves}", [0], SamplingParams(max_tokens=1), None)
        request = ReqContext(owner.request_id)
        state = RequestOffloadState(self._config, owner, request, RequestOffloadingContext())
        state.finished_signaled = True
        sources: dict[OffloadKey, list[int]] = {}
        for index, key in enumerate(context.keys):
            if key in missing and (blocks := self._blocks(text, index)):
                sources[key] = blocks
                request.set_offload_key_position(key, (index + 1) * self._whole[0].tokens_per_chunk)
        self._saving = text
        room = sink.prepare_store(list(sources), request)
        self._saving = None
        if not (room and room.keys_to_store):
            return False
        self._tier._req_status[owner.request_id] = state
        blocks = [block for key in room.keys_to_store for block in sources[key]]
        source = GPULoadStoreSpec(blocks, group_sizes=[len(blocks)], block_indices=[0])
        # If one of the blocks is reused all the same, the fence makes that step wait for the copy.
        sink.add_job(
            owner.request_id, room.keys_to_store, source, room.store_spec, fenced_block_ids=blocks
        )
        self._copies[owner.request_id] = context
        return True

    def _blocks(self, text: _Text, chunk: int) -> list[int]:
        """The device's blocks for one chunk of a context, or none if any has been reused."""
        group, count = self._whole[0], self._config.blocks_per_chunk
        stride, find = group.hashes_per_chunk // count, self._pool.cached_block_hash_to_block
        hashes = text.block_hashes[chunk * count * stride : (chunk + 1) * count * stride]
        suffix = group.group_idx.to_bytes(4, "big")
        blocks = [find.get_one_block(hash + suffix) for hash in hashes[stride - 1 :: stride]]
        return [block.block_id for block in blocks] if all(blocks) else []

    def on_request_removed(self, req_id: str) -> None:
        if context := self._copies.pop(req_id, None):
            self._policy.saved(context)

    def first_live_chunk_idx(self, req_status: RequestOffloadState, group: int) -> None:
        """It never reads a request's own blocks."""
