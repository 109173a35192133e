"""What vLLM asks of a platform: data types, defaults, and which worker and attention to use.

A gateway on a CPU-only node builds its config here too, for a model that runs on GPUs elsewhere.
So what the CPU cannot run is refused by the worker, not by this class.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms.cpu import CpuPlatform

from actors.engine.cpu import WORKER

if TYPE_CHECKING:
    from vllm.config import VllmConfig

BLOCK_SIZE = 16
"""Small, because on a CPU every token that a prefix hit misses is costly to compute again."""

# Huge pages for large tensors, which speed up attention's scattered reads of the KV cache. torch
# reads this once, at its first allocation, which is why it cannot wait for the worker.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def has_native_bfloat16() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


class PortableCpuPlatform(CpuPlatform):
    """vLLM's CPU platform, without the compiled kernels that only its CPU build has."""

    simple_compile_backend = "eager"

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        """What `--dtype auto` chooses from. Emulated bfloat16 is slower than float32."""
        return [torch.bfloat16, torch.float32] if has_native_bfloat16() else [torch.float32]

    @classmethod
    def pre_register_and_update(cls, parser: object = None) -> None:
        from vllm import ModelRegistry
        from vllm.model_executor.models import registry

        # On first meeting an architecture, vLLM would import itself again in a child process, for
        # ten seconds, only to keep CUDA out of this one. Relies on it calling this name to do so.
        registry._run_in_subprocess = lambda inspect: inspect()
        # vLLM's own Llama is made of the layers that `layers.py` speeds up. The default is
        # transformers' Llama, whose small operations only torch.compile would fuse.
        llama = "vllm.model_executor.models.llama:LlamaForCausalLM"
        ModelRegistry.register_model("LlamaForCausalLM", llama)

    @classmethod
    def import_kernels(cls) -> None:
        """Imports nothing: the wheel's kernels are for CUDA. The worker installs replacements."""

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """Registers nothing, because no Triton kernel runs on this platform."""

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def opaque_attention_op(cls) -> bool:
        """Nothing is compiled, so attention need not go through torch's dispatcher."""
        return False

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        from actors.engine.cpu.attention import PagedAttentionBackend

        # Relies on the selector's config being a named tuple of this method's arguments.
        reasons = PagedAttentionBackend.validate_configuration(
            device_capability=None, **attn_selector_config._asdict()
        )
        if reasons:
            raise ValueError(
                f"This model's attention cannot run on the CPU: {'; '.join(reasons)}. "
                "Head size and --block-size must be multiples of 16, and the KV cache unquantized."
            )
        return ".".join(PagedAttentionBackend.full_cls_name())

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        from vllm.config import CompilationMode

        # torch.compile needs a C++ compiler and minutes, and cannot trace the numba kernels.
        vllm_config.compilation_config.mode = CompilationMode.NONE
        # The other setting, "all", would select the CPU build's kernels.
        vllm_config.compilation_config.custom_ops = ["none"]

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = WORKER
        # The CPU runner computes on the thread that schedules, so there is nothing to overlap.
        # A custom executor, such as the modelled GPU's, keeps the setting that it was given.
        if parallel.distributed_executor_backend in ("uni", "mp", "ray", "external_launcher"):
            vllm_config.scheduler_config.async_scheduling = False
        if not vllm_config.cache_config.user_specified_block_size:
            vllm_config.cache_config.block_size = BLOCK_SIZE
        vllm_config.compilation_config.cudagraph_capture_sizes = []
        # vLLM would pin each rank to the cores of one NUMA node, whatever other replicas use them.
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        # Otherwise a mixture of experts asks for a CUDA stream.
        os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: VllmConfig) -> None:
        """Changes nothing: the attention backend takes the block size that is already set."""
