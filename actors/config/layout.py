"""What vLLM's flags make of a replica: its ranks, their devices, and the nodes that they span."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from actors.config import vllm_flags


@dataclass(frozen=True)
class Layout:
    rank_devices: int = 1
    """What one rank runs on: the product of the tensor, pipeline and context sizes."""
    ranks: int = 1
    """Data-parallel ranks that share their experts, and so step together."""
    nodes: int = 1
    copies: int = 1
    """Data parallelism without expert parallelism is this many whole replicas."""

    @classmethod
    def of(cls, words: Sequence[str]) -> "Layout":
        return cls.from_sizes(
            math.prod(flag.size(words) or 1 for flag in vllm_flags.RANK_SIZES),
            vllm_flags.DATA_PARALLEL_SIZE.size(words) or 1,
            vllm_flags.EXPERT_PARALLEL.is_on(words, vllm_flags.NO_EXPERT_PARALLEL),
            vllm_flags.NNODES.size(words) or 1,
            vllm_flags.DATA_PARALLEL_SIZE_LOCAL.size(words),
        )

    @classmethod
    def from_sizes(
        cls, rank_devices: int, data: int, expert_parallel: bool, nodes: int, local: int | None
    ) -> "Layout":
        if local and data % local:
            raise ValueError("--data-parallel-size-local must divide --data-parallel-size")
        if local and nodes == 1:
            nodes = data // local
        node_devices, left_over = divmod(rank_devices * data, nodes)
        if left_over or max(node_devices, rank_devices) % min(node_devices, rank_devices):
            raise ValueError(
                f"the parallel sizes call for {data} x {rank_devices} devices, "
                f"which --nnodes {nodes} does not divide evenly"
            )
        if expert_parallel:
            return cls(rank_devices, data, nodes)
        return cls(rank_devices, 1, max(nodes // data, 1), copies=data)

    @property
    def devices(self) -> int:
        return self.rank_devices * self.ranks

    @property
    def node_devices(self) -> int:
        return self.devices // self.nodes

    @property
    def splits_ranks(self) -> bool:
        """Each rank spans nodes. Its first has the scheduler, and the others only compute."""
        return self.nodes > self.ranks

    def ranks_on(self, node: int) -> range:
        """The ranks with any devices on one of its nodes."""
        first = node * self.node_devices // self.rank_devices
        return range(first, first + max(self.ranks // self.nodes, 1))

    def schedules_on(self, node: int) -> bool:
        return node * self.node_devices % self.rank_devices == 0
