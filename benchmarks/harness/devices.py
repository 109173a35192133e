"""The benchmarks' devices: real models on real GPUs, with step times from NVIDIA's estimator."""

from typing import NamedTuple

from cluster.planning.estimator import estimated_profile
from cluster.planning.flags import EngineFlags
from scheduler.simulation.workload import Profile


class Device(NamedTuple):
    model: str
    gpu: str
    tensor_parallel_size: int = 1
    ranks: int = 1

    @property
    def flags(self) -> EngineFlags:
        """The cache is stated, so that the tuned peers stay valid when vLLM's defaults change."""
        return EngineFlags(
            self.tensor_parallel_size,
            data_parallel_size=self.ranks,
            enable_expert_parallel=self.ranks > 1,
            gpu_memory_utilization=0.92,
            kv_cache_dtype="bfloat16",
        )

    @property
    def profile(self) -> Profile:
        """Takes a few seconds the first time, and needs the `estimator` extra."""
        return estimated_profile(self.model, self.gpu, self.flags)


DEVICES = {
    "dense": Device("Qwen/Qwen3-8B", "h100"),
    "moe": Device("Qwen/Qwen3-30B-A3B", "h200"),
    "sliding": Device("openai/gpt-oss-20b", "h100"),
    "mamba": Device("Qwen/Qwen3.5-27B", "h100", 2),
}
# The slower half of the `mixed` fleet.
DENSE_A100 = Device("Qwen/Qwen3-8B", "a100")
# One model on one node, as eight ranks that step together and as one rank of eight GPUs.
WIDE = Device("Qwen/Qwen3-235B-A22B", "h200", ranks=8)
WIDE_TP = Device("Qwen/Qwen3-235B-A22B", "h200", 8)
