"""Describes vLLM's KV cache groups in the terms of `scheduler.kv_layout`."""

from collections import Counter
from dataclasses import replace

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import (
    CircularBufferManager,
    MambaManager,
    SingleTypeKVCacheManager,
)

from scheduler.kv_layout import UNLIMITED, KVGroups, KVLayout


def layout_of(scheduler: Scheduler) -> KVLayout | None:
    """None for a plain cache."""
    managers = scheduler.kv_cache_manager.coordinator.single_type_managers
    lag_steps = scheduler.vllm_config.max_concurrent_batches - 1
    alike = Counter(group_of(scheduler, manager) for manager in managers)
    aligned = scheduler.need_mamba_block_aligned_split
    layout = KVLayout(
        groups=tuple(replace(group, count=count) for group, count in alike.items()),
        step_tokens=1 + scheduler.num_spec_tokens + scheduler.num_lookahead_tokens,
        chunk_alignment=scheduler.cache_config.block_size if aligned else 0,
        whole_last_chunk=scheduler.mamba_has_prefill_checkpoint_blocks,
        spare_blocks=lag_steps * aligned * sum(isinstance(m, MambaManager) for m in managers),
    )
    return None if layout == KVLayout((KVGroups(1, scheduler.block_size),)) else layout


def releases_blocks(manager: SingleTypeKVCacheManager) -> bool:
    """Whether a group gives up a request's earlier blocks as the request grows."""
    return manager.max_admission_blocks_per_request is not None or isinstance(manager, MambaManager)


def group_of(scheduler: Scheduler, manager: SingleTypeKVCacheManager) -> KVGroups:
    ahead_tokens = scheduler.num_lookahead_tokens
    if isinstance(manager, CircularBufferManager):
        return KVGroups(1, block_size=UNLIMITED)  # One block serves a request of any length.
    if not releases_blocks(manager):
        return KVGroups(1, manager.block_size, ahead_tokens=ahead_tokens)
    if isinstance(manager, MambaManager):
        # With prefix caching each chunk reads one state and writes another, and may save a third.
        written = scheduler.vllm_config.max_concurrent_batches if manager.prefix_caching else 0
        states = 1 + written + manager.has_prefill_checkpoint_blocks
        return KVGroups(1, manager.block_size, 1, states, manager.num_speculative_blocks)
    # Llama 4's local attention keeps between none and all of a chunk. One token short of a power of
    # two it keeps the most; a sliding window keeps the same at any length.
    length = UNLIMITED - 1
    kept_tokens = length - manager.get_num_skipped_tokens(length)
    most_blocks = manager.max_admission_blocks_per_request
    return KVGroups(1, manager.block_size, kept_tokens, most_blocks, ahead_tokens=ahead_tokens)
