"""The parts of a step that NVIDIA's estimator cannot price whole, from its times for each kernel.

It takes every rank to have the same step, so the experts' time is taken apart from a rank's own.
Between nodes it sends all of a collective through one GPU's network card, where NCCL uses every
card of the node, and so it gives seconds for steps that take tenths.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from actors.config.layout import Layout

# By what their names contain: the kernels that move tokens between GPUs, and the routed experts.
EXCHANGES, EXPERTS = ("dispatch", "allreduce", "_ar"), ("_moe",)
ACTIVATION_BYTES = 2


class Exchanges:
    """Each method takes the tokens that every rank has in a step."""

    def __init__(
        self,
        layout: Layout,
        compile_for: Callable[[int, int], Any],
        tensor_size: int,
        node: Mapping[str, Any],
        model: Mapping[str, Any],
    ) -> None:
        """`compile_for` gives the estimator's engine for a tensor and a data-parallel size."""
        self._ranks, stage_gpus = layout.ranks, tensor_size * layout.ranks
        self._node_gpus = min(node["num_gpus_per_node"], layout.node_devices, stage_gpus)
        self.nodes = -(-stage_gpus // self._node_gpus)
        """How many nodes a layer's collectives span."""
        self._whole = functools.cache(lambda: compile_for(tensor_size, layout.ranks))
        node_tensor_size = min(tensor_size, self._node_gpus)
        self._node_ranks = self._node_gpus // node_tensor_size
        self._one_node = functools.cache(lambda: compile_for(node_tensor_size, self._node_ranks))
        # Each layer gathers the tokens and scatters them back, and twice if attention spans nodes.
        passes = 2 * model["layers"] * (2 if tensor_size > self._node_gpus else 1)
        crossing_bytes = model["hidden_size"] * ACTIVATION_BYTES * (1 - 1 / self.nodes)
        node_bytes_per_ms = self._node_gpus * node["inter_node_bw"] / 1000
        self._crossing_token_ms = passes * crossing_bytes / node_bytes_per_ms
        self._crossing_ms = passes * node["p2p_latency"] * 1000

    def estimated_ms(self, tokens: int) -> tuple[float, float]:
        """The estimator's times for the experts, and for the exchanges."""
        return _kernels_ms(self._whole(), tokens)

    def correction_ms(self, tokens: int) -> float:
        """What to add to the estimator's step: an exchange in each node, and one between them."""
        if self.nodes == 1:
            return 0.0
        total = tokens * self._ranks
        _, inside_ms = _kernels_ms(self._one_node(), -(-total // self._node_ranks))
        crossing_ms = self._crossing_ms + self._crossing_token_ms * total
        return float(inside_ms + crossing_ms - self.estimated_ms(tokens)[1])

    def shared_ms(self, tokens: int) -> float:
        return sum(self.estimated_ms(tokens)) + self.correction_ms(tokens)


@functools.lru_cache(maxsize=4096)
def _kernels_ms(engine: Any, tokens: int) -> tuple[float, float]:
    kernels, _, _ = engine.mixed_step_breakdown_per_op(tokens, 0, tokens, 2)
    experts_ms = exchanges_ms = 0.0
    for name, ms, *_ in kernels:
        if any(part in name for part in EXCHANGES):
            exchanges_ms += ms
        elif any(part in name for part in EXPERTS):
            experts_ms += ms
    return experts_ms, exchanges_ms
