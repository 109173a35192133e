"""A pretend machine of eight GPUs, as NVML describes it. No kernel can run on it."""

import sys
from types import ModuleType, SimpleNamespace

GPUS = 8
CARDS = {
    "h100": SimpleNamespace(name="NVIDIA H100 80GB HBM3", mebibytes=81_559, capability=(9, 0)),
    "l4": SimpleNamespace(name="NVIDIA L4", mebibytes=23_034, capability=(8, 9)),
    "t4": SimpleNamespace(name="Tesla T4", mebibytes=15_360, capability=(7, 5)),
}


class Machine:
    """Create it before vLLM first looks for a platform, which then is its real `CudaPlatform`."""

    def __init__(self):
        self.card = CARDS["h100"]
        # vLLM's compiled kernels link against the driver's library.
        for kernels in "_C_stable_libtorch", *(f"vllm_flash_attn._vllm_fa{n}_C" for n in (2, 3)):
            sys.modules[f"vllm.{kernels}"] = ModuleType("kernels")
        import torch
        from vllm.third_party import pynvml

        for kernel in "cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8":
            setattr(torch.ops._C, kernel, lambda capability: capability >= 90)
        torch.cuda._raw_device_count_nvml = lambda: GPUS
        vars(pynvml).update(
            nvmlInit=lambda: None,
            nvmlShutdown=lambda: None,
            nvmlDeviceGetCount=lambda: GPUS,
            nvmlDeviceGetHandleByIndex=lambda index: index,
            nvmlDeviceGetName=lambda _: self.card.name,
            nvmlDeviceGetCudaComputeCapability=lambda _: self.card.capability,
            nvmlDeviceGetMemoryInfo=lambda _: SimpleNamespace(total=self.memory_bytes),
        )

    @property
    def memory_bytes(self):
        return self.card.mebibytes * 2**20

    def insert(self, card):
        from vllm.platforms import current_platform

        self.card = CARDS[card]
        current_platform.get_device_capability.cache_clear()
