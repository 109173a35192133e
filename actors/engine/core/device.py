"""Finds out what a worker runs on, before its engine is configured."""

import logging
from dataclasses import dataclass

import torch
from vllm.platforms import current_platform

from actors import resources
from actors.settings import StartupError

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
