"""Describes a KV layout to vLLM, which then builds its real groups, managers and block pool."""

import math

import torch
from vllm.config import VllmConfig
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig, MambaSpec

from benchmarks.harness.modelled_gpu.options import Layout

# Qwen's kernels for linear attention work through a prompt this many tokens at a time.
KERNEL_CHUNK_TOKENS = 64


def set_block_sizes(config: VllmConfig, layout: Layout) -> None:
    """Does what vLLM's platform does for a hybrid model once its layers are loaded."""
    cache = config.cache_config
    cache.block_size = max(cache.block_size, layout.least_block_size)
    if layout.mamba_groups:
        whole_request = config.model_config.max_model_len
        cache.mamba_block_size = cache.block_size if cache.enable_prefix_caching else whole_request


def layer_configs(config: VllmConfig, layout: Layout) -> dict[str, KVCacheLayerConfig]:
    """One layer for each group. The scheduler sees groups and blocks, never layers or bytes."""
    attention = _attention_spec(config)
    layers = {"full": FullAttentionManager.layer_config(attention)}
    for group in range(layout.sliding_groups):
        layers[f"sliding-{group}"] = SlidingWindowManager.layer_config(
            attention, sliding_window=layout.window_tokens
        )
    for group in range(layout.mamba_groups):
        layers[f"mamba-{group}"] = _mamba_layer(config, layout)
    return layers


def memory_bytes(config: VllmConfig, kv_tokens: int) -> int:
    """The memory for a pool of `kv_tokens`, and for the null block that vLLM sets aside."""
    spec = _attention_spec(config)
    return (kv_tokens // spec.block_size + 1) * spec.page_size_bytes


def _attention_spec(config: VllmConfig) -> AttentionSpec:
    block_size = config.cache_config.block_size
    return AttentionSpec(block_size=block_size, num_kv_heads=1, head_size=1, dtype=torch.float16)


def _mamba_layer(config: VllmConfig, layout: Layout) -> KVCacheLayerConfig:
    """Follows `MambaBase.get_kv_cache_config`."""
    cache = config.cache_config
    spec = MambaSpec(
        block_size=cache.mamba_block_size,
        shapes=((1,),),
        dtypes=(torch.float16,),
        page_size_padded=_attention_spec(config).page_size_bytes,
    )
    checkpoints = layout.checkpoints_within_chunk and cache.enable_prefix_caching
    alignment = math.lcm(cache.prefix_match_unit or cache.block_size, KERNEL_CHUNK_TOKENS)
    return MambaManager.layer_config(
        spec,
        enable_prefix_caching=cache.enable_prefix_caching,
        num_speculative_blocks=config.num_speculative_tokens,
        num_prefill_checkpoint_blocks=int(checkpoints),
        prefill_checkpoint_alignment=alignment if checkpoints else None,
    )
