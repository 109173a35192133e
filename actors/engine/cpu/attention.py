"""The attention backend: hands vLLM's batch to the kernels."""

import itertools
from dataclasses import dataclass
from typing import Any, ClassVar

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import KVCacheLayout

from actors.engine.cpu.attention_kernels import Layer, attend, write_cache
from actors.engine.cpu.simd import ELEMENTS, LANES

NO_WINDOW = 2**31


@dataclass(frozen=True)
class Batch:
    """One step's layout, shared by all layers."""

    slots: NDArray[np.int64]
    query_starts: NDArray[np.int32]
    lengths: NDArray[np.int32]
    block_table: NDArray[np.int32]
    threads: int


def share_torch_threads() -> int:
    """Gives numba as many threads as torch has, so that the two use one OpenMP team."""
    wanted = torch.get_num_threads()
    threads = min(wanted, numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(threads)
    # numba's first call sets OpenMP's thread count, which is also torch's, to every core.
    if torch.get_num_threads() != wanted:
        torch.set_num_threads(wanted)
    return threads


class BatchBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # The base class marks its constructor abstract, though it is complete.
        super().__init__(*args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Batch:
        return Batch(
            slots=common_attn_metadata.slot_mapping.numpy(),
            query_starts=common_attn_metadata.query_start_loc.numpy(),
            lengths=common_attn_metadata.seq_lens.numpy(),
            block_table=common_attn_metadata.block_table_tensor.numpy(),
            threads=share_torch_threads(),
        )


class PagedAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        **options: object,
    ) -> None:
        options["alibi_slopes"] = alibi_slopes
        if unknown := [name for name, value in options.items() if value is not None]:
            raise ValueError(f"Attention with {', '.join(unknown)} cannot run on the CPU.")
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.kv_cache_dtype = kv_cache_dtype
        self._window = sliding_window or NO_WINDOW
        self._soft_cap = float(logits_soft_cap or 0)
        self._owns_cache = kv_sharing_target_layer_name is None
        self._bidirectional = attn_type == AttentionType.ENCODER_ONLY
        if self._bidirectional and (sliding_window or logits_soft_cap):
            raise ValueError(
                "An encoder with a sliding window or a soft cap cannot run on the CPU."
            )
        self._sizes: tuple[float, ...] = ()

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Batch | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        batch = attn_metadata
        if batch is None:  # A profiling run has no cache.
            return output.zero_()
        if self._bidirectional:
            return self._attend_within_inputs(query, key, value, batch, output)
        if not self._sizes:
            self._sizes = tuple(self._describe(query, value, kv_cache))
        element, cache = ELEMENTS[kv_cache.dtype], kv_cache.data_ptr()
        if self._owns_cache:
            key, key_stride = self._rows(key)
            value, value_stride = self._rows(value)
            keys, values = (key.data_ptr(), key_stride), (value.data_ptr(), value_stride)
            write_cache(element, self._sizes, cache, *keys, *values, batch.slots)
        query, query_stride = self._rows(query)
        attend(
            element,
            self._sizes,
            cache,
            query.data_ptr(),
            query_stride,
            output.data_ptr(),
            batch.query_starts,
            batch.lengths,
            batch.block_table,
            batch.threads,
        )
        return output

    def _attend_within_inputs(
        self, query: Tensor, key: Tensor, value: Tensor, batch: Batch, output: Tensor
    ) -> Tensor:
        """An encoder has no cache: each input is whole in its step, and sees all of itself."""
        heads = [t.view(len(t), -1, self.head_size) for t in (query, key, value, output)]
        for start, end in itertools.pairwise(batch.query_starts.tolist()):
            *parts, out = (t[None, start:end].transpose(1, 2) for t in heads)
            out.copy_(scaled_dot_product_attention(*parts, scale=self.scale, enable_gqa=True))  # type: ignore[misc]
        return output

    def _rows(self, heads: torch.Tensor) -> tuple[torch.Tensor, int]:
        """The tensor with each token's heads side by side, and its stride from token to token."""
        strides = heads.stride()
        if strides[1:] in ((1,), (self.head_size, 1)):
            return heads, strides[0]
        return heads.contiguous(), heads[0].numel()

    def _describe(self, query: torch.Tensor, value: torch.Tensor, cache: torch.Tensor) -> Layer:
        """The kernels read raw memory, so this checks that it is laid out as they assume."""
        _, kv_heads, block_size, width = cache.shape
        if width != 2 * self.head_size or not cache[0].is_contiguous():
            raise ValueError(f"CPU attention cannot use a KV cache of shape {tuple(cache.shape)}.")
        if query.dtype != cache.dtype or (value is not None and value.dtype != cache.dtype):
            raise ValueError(f"CPU attention needs {cache.dtype} inputs, like its KV cache.")
        return Layer(
            heads=self.num_heads,
            kv_heads=kv_heads,
            head_size=self.head_size,
            block_size=block_size,
            block_stride=cache.stride(0),
            window=self._window,
            scale=self.scale,
            soft_cap=self._soft_cap,
        )


class PagedAttentionBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = list(ELEMENTS)
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto"]
    forward_includes_kv_cache_update = True

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[PagedAttention]:
        return PagedAttention

    @staticmethod
    def get_builder_cls() -> type[BatchBuilder]:
        return BatchBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[MultipleOf]:
        return [MultipleOf(LANES)]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size % LANES == 0

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_ONLY)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)
