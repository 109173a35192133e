"""Finds out what a worker runs on, before its engine is configured."""

import logging
from argparse import Namespace
from dataclasses import dataclass

import torch
from vllm.config import CacheConfig
from vllm.platforms import current_platform
from vllm.utils.flashinfer import has_flashinfer

from actors.common import resources
from actors.config.settings import StartupError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProbedDevice:
    name: str
    memory_bytes: int | None
    warning: str | None = None


def probe(gpus: int, node_share: float) -> ProbedDevice:
    if gpus and current_platform.is_cpu():
        raise StartupError(
            "Ray gave this worker a GPU, but CUDA cannot see it. Check the driver with nvidia-smi."
        )
    if not gpus and not current_platform.is_cpu():
        raise StartupError(
            "This worker has no GPU from Ray, and vLLM did not choose the CPU. "
            "If VLLM_PLUGINS is set, add paceline_cpu to it."
        )
    try:
        if not gpus:
            return ProbedDevice("cpu", int(resources.memory_bytes() * node_share))
        # Ask torch: for a MIG slice, NVML would report the whole card's memory.
        properties = torch.cuda.get_device_properties(0)
        return ProbedDevice(properties.name, properties.total_memory)
    except Exception as error:
        warning = f"Could not read the device's memory ({error}). Set --chunk-size to suit it."
        logger.warning(warning)
        return ProbedDevice("gpu" if gpus else "cpu", None, warning)


def require_stated_share(arguments: Namespace, gpus: range) -> None:
    """Refuses a GPU that another program uses, unless a flag says how much of it to take.

    With no such flag vLLM takes all the memory that is free, and whichever program grows next
    fails. A GPU counts as shared when it lacks the room for vLLM's own fixed default share.
    """
    flags = "gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override"
    if any(getattr(arguments, flag) is not None for flag in flags):
        return
    for index in gpus:
        free = 1 - _used_share(index)
        if free < CacheConfig.DEFAULT_GPU_MEMORY_UTILIZATION:
            raise StartupError(
                f"Another program holds {1 - free:.0%} of the memory of this replica's GPU, and "
                "the replica would take all the rest. Stop that program, or give the replica's "
                f"share as --gpu-memory-utilization, below {free:.2f}."
            )


def _used_share(index: int) -> float:
    """The part of a GPU's memory that is taken, or 0 where the driver cannot tell."""
    try:
        card = torch.cuda.get_device_properties(index)
        # For a MIG slice, NVML would count what the card's other slices hold.
        return 0 if "MIG" in card.name else torch.cuda.device_memory_used(index) / card.total_memory
    except Exception as error:
        logger.warning("Could not tell whether another program uses GPU %d (%s).", index, error)
        return 0


def missing_kernels() -> list[str]:
    """A warning for the operator of a CUDA device. vLLM says this only in the engine's log."""
    if has_flashinfer():
        return []
    return [
        "FlashInfer's kernels are off, which can slow this replica. Set CUDA_HOME to a CUDA "
        "toolkit, or run `vllm download-kernels`."
    ]
