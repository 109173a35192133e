"""A mixture of experts in plain torch: each expert multiplies the tokens routed to it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def cpu_prepack_moe_weight(weight: Tensor, isa: str) -> Tensor:
    """torch multiplies by the weights as they were loaded."""
    return weight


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
    for expert in routed_experts.unique().tolist():
        tokens, choices = torch.where(routed_experts == expert)
        bias = None if gate_up_bias is None else gate_up_bias[expert]
        gate, up = functional.linear(hidden[tokens], gate_up[expert], bias).chunk(2, dim=-1)
        bias = None if down_bias is None else down_bias[expert]
        result = functional.linear(ACTIVATIONS[activation](gate) * up, down[expert], bias).float()
        if not already_weighted:
            result *= routing_weights[tokens, choices, None]
        total.index_add_(0, tokens, result)
    output.copy_(total)
