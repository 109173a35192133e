"""Replaces a loaded model's most common layers with faster code. Unusual ones keep vLLM's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearBase, RowParallelLinear
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from actors.engine.cpu import layer_kernels
from actors.engine.cpu.simd import ELEMENTS, LANES

Product = Callable[[Tensor, Tensor | None, Tensor | None], Tensor]
"""`F.linear`'s signature, which vLLM expects of a layer's `cpu_linear`."""


def check_cpu_sgl_kernel(n: int, k: int, dtype: torch.dtype) -> bool:
    """Keeps vLLM from choosing its AMX kernel for a layer, which only its CPU build has."""
    return False


def accelerate(model: nn.Module) -> None:
    for layer in model.modules():
        # A subclass that computes something else overrides `forward_native`.
        native = getattr(type(layer), "forward_native", None)
        if native is RMSNorm.forward_native:
            _fuse_rms_norm(layer)
        elif native is SiluAndMul.forward_native:
            layer.forward = _silu_and_mul
        elif native is RotaryEmbedding.forward_native:
            _fuse_rotation(layer)
        elif type(layer).forward is Attention.forward:
            _call_attention_directly(layer)
        elif isinstance(layer, LinearBase | ParallelLMHead):
            _pack_weight(layer)
    for layer in model.modules():
        _shorten_calls(layer)


def _shorten_calls(layer: nn.Module) -> None:
    """Bypasses `nn.Module`'s call overhead, which a step would otherwise pay a thousand times."""
    # A child found in the instance's dictionary needs no call to `__getattr__`.
    vars(layer).update(layer.named_children())
    # Relies on `Module.__call__` going straight to `_compiled_call_impl` when that is set. It then
    # runs no hooks, so layers that have some are left alone.
    if not (layer._forward_hooks or layer._forward_pre_hooks):
        layer._compiled_call_impl = layer.forward


def packed_product(weight: Tensor) -> Product | None:
    """A product with `weight` laid out for oneDNN, where this machine can do that."""
    onednn = torch.ops.mkldnn
    if not torch.backends.mkldnn.is_available() or not (
        weight.dtype == torch.float32
        or (weight.dtype == torch.bfloat16 and onednn._is_mkldnn_bf16_supported())
    ):
        return None
    # The two operations that torch's own compiler emits for a frozen linear layer.
    packed = onednn._reorder_linear_weight(weight, 32)
    linear = onednn._linear_pointwise.default
    return lambda x, _, bias: linear(x, packed, bias, "none", [], "")


def _pack_weight(layer: nn.Module) -> None:
    # Relies on vLLM setting `_cpu_skip_gemm_dispatch` where the model reads a weight directly.
    if getattr(layer, "_cpu_skip_gemm_dispatch", False) or layer.weight.ndim != 2:
        return
    if (product := packed_product(layer.weight.data)) is None:
        return
    layer.cpu_linear = product
    if isinstance(layer, ParallelLMHead):  # Keep its weight, which may be the embedding table too.
        return
    layer.weight.data = layer.weight.new_empty(0)
    # A layer that is whole on this rank only computes the product, so call that directly. A sharded
    # one keeps vLLM's `forward`, which splits its input, adds the bias once and sums the ranks.
    plain = type(layer).forward in (ColumnParallelLinear.forward, RowParallelLinear.forward)
    if plain and layer.tp_size == 1 and not layer.skip_bias_add:
        bias = layer.bias
        if layer.return_bias:
            layer.forward = lambda x: (product(x, None, bias), None)
        else:
            layer.forward = lambda x: product(x, None, bias)


def _call_attention_directly(layer: nn.Module) -> None:
    """Skips vLLM's reshaping of the tensors, and its wrappers for features that only GPUs have."""
    name, attend = layer.layer_name, layer.impl.forward
    width = layer.num_heads * layer.head_size_v

    def forward(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        batches = get_forward_context().attn_metadata
        if args or kwargs or batches is None:
            return Attention.forward(layer, query, key, value, *args, **kwargs)
        output = query.new_empty(query.shape[0], width)
        return attend(layer, query, key, value, layer.kv_cache, batches[name], output)

    layer.forward = forward


def _fuse_rms_norm(layer: nn.Module) -> None:
    weight, width, epsilon = layer.weight, layer.hidden_size, float(layer.variance_epsilon)
    if width % LANES or layer.variance_size_override is not None:
        return
    dtype, element = weight.dtype, ELEMENTS[weight.dtype]

    def forward(x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        if x.dtype != dtype or (residual is not None and not _has_layout_of(residual, x)):
            return layer.forward_native(x, residual)
        x = x.contiguous()
        output = torch.empty_like(x)
        layer_kernels.rms_norm(
            element,
            output.data_ptr(),
            x.data_ptr(),
            0 if residual is None else residual.data_ptr(),
            weight.data_ptr(),
            x.numel(),
            width,
            epsilon,
        )
        return output if residual is None else (output, residual)

    layer.forward = forward


def _has_layout_of(residual: Tensor, x: Tensor) -> bool:
    return residual.dtype == x.dtype and residual.shape == x.shape and residual.is_contiguous()


def _silu_and_mul(x: Tensor) -> Tensor:
    *rows, both_halves = x.shape
    width = both_halves // 2
    if width % LANES or not x.is_contiguous():
        return SiluAndMul.forward_native(x)
    output = x.new_empty(*rows, width)
    addresses = output.data_ptr(), x.data_ptr()
    layer_kernels.silu_and_mul(ELEMENTS[x.dtype], *addresses, output.numel(), width)
    return output


def _fuse_rotation(layer: nn.Module) -> None:
    if not layer.is_neox_style or layer.rotary_dim % (2 * LANES):
        return
    table = layer.cos_sin_cache.contiguous()
    dtype, element = table.dtype, ELEMENTS[table.dtype]
    sizes = len(table), layer.head_size, layer.rotary_dim

    def fits(heads: Tensor) -> bool:
        return heads.dtype == dtype and heads.ndim == 2 and heads.stride(1) == 1

    def forward(positions: Tensor, query: Tensor, key: Tensor | None = None) -> tuple[Tensor, ...]:
        if key is None or positions.dtype != torch.int64 or not (fits(query) and fits(key)):
            return layer.forward_native(positions, query, key)
        positions = positions.contiguous()
        angles = positions.data_ptr(), table.data_ptr()
        for heads in query, key:
            rows = heads.data_ptr(), *heads.shape, heads.stride(0)
            layer_kernels.rotate(element, *rows, *angles, *sizes)
        return query, key

    layer.forward = forward
