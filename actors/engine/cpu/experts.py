"""A mixture of experts in plain torch: each expert multiplies the tokens routed to it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

ON_ANOTHER_RANK = -1
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def cpu_prepack_moe_weight(weight: Tensor, isa: str) -> Tensor:
    """torch multiplies by the weights as they were loaded."""
    return weight


def with_own_experts(apply: Callable[..., None]) -> Callable[..., None]:
    """vLLM's CPU experts ignore `expert_map`, which numbers those that this rank holds.

    Relies on vLLM passing `topk_ids` and `expert_map` by name.
    """

    def mapped(*args: Any, topk_ids: Tensor, expert_map: Tensor | None, **kwargs: Any) -> None:
        if expert_map is not None:
            # Padding is routed to no expert, by the same number.
            topk_ids = expert_map[topk_ids].masked_fill(topk_ids < 0, ON_ANOTHER_RANK)
        apply(*args, topk_ids=topk_ids, expert_map=None, **kwargs)

    return mapped


def cpu_fused_moe(
    output: Tensor,
    hidden: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    routing_weights: Tensor,
    routed_experts: Tensor,
    activation: str,
    isa: str,
    already_weighted: bool = False,
) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"Experts with the {activation} activation cannot run on the CPU.")
    total = torch.zeros_like(output, dtype=torch.float32)
    for expert in set(routed_experts.unique().tolist()) - {ON_ANOTHER_RANK}:
        tokens, choices = torch.where(routed_experts == expert)
        bias = None if gate_up_bias is None else gate_up_bias[expert]
        gate, up = functional.linear(hidden[tokens], gate_up[expert], bias).chunk(2, dim=-1)
        bias = None if down_bias is None else down_bias[expert]
        result = functional.linear(ACTIVATIONS[activation](gate) * up, down[expert], bias).float()
        if not already_weighted:
            result *= routing_weights[tokens, choices, None]
        total.index_add_(0, tokens, result)
    output.copy_(total)
