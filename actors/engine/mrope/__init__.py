"""Token-major M-RoPE positions, stored as `[tokens, axes]` and only for prompts with media.

They replace vLLM's axis-major table, which has room for every request at the model's full length.
This file does not import vLLM, so that the CUDA kernel can be run with only torch and triton.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from actors.engine.cpu import WORKER as CPU_WORKER

if TYPE_CHECKING:
    from vllm.config import VllmConfig

LAYOUT_KEY = "paceline_mrope_layout"

# For each device: the worker class that uses vLLM's table, and its token-major subclass.
WORKERS = {
    "cpu": (CPU_WORKER, "actors.engine.mrope.cpu_worker.TokenMajorCpuWorker"),
    "cuda": (
        "vllm.v1.worker.gpu_worker.Worker",
        "actors.engine.mrope.cuda_worker.TokenMajorCudaWorker",
    ),
}


def configure(vllm_config: VllmConfig, token_major: bool | None) -> None:
    """Chooses the layout of a finished config. `None` means token-major on CPU only.

    Raises `ValueError`, with the config unchanged, if token-major is asked for and is unsupported.
    """
    if not vllm_config.model_config.uses_mrope:
        return
    device = vllm_config.device_config.device_type
    unsupported = _unsupported_feature(vllm_config)
    if token_major and unsupported:
        raise ValueError(
            f"Token-major M-RoPE does not work with {unsupported}. Leave out --token-major-mrope."
        )
    if token_major is None:
        token_major = device == "cpu" and not unsupported

    parallel = vllm_config.parallel_config
    if parallel.worker_cls in WORKERS.get(device, ()):
        stock_worker, token_major_worker = WORKERS[device]
        parallel.worker_cls = token_major_worker if token_major else stock_worker
    # A compiled graph has the strides of the positions baked in, and gives wrong answers for the
    # other layout. vLLM's compile-cache key omits the worker class but includes
    # `additional_config`, so the layout goes in a copy of that.
    if isinstance(vllm_config.additional_config, dict):
        layout = "token-major" if token_major else "axis-major"
        vllm_config.additional_config = {**vllm_config.additional_config, LAYOUT_KEY: layout}


def _unsupported_feature(config: VllmConfig) -> str | None:
    device, worker = config.device_config.device_type, config.parallel_config.worker_cls
    if device not in WORKERS:
        return f"{device} devices"
    if worker not in WORKERS[device]:
        return f"the worker class {worker}"
    if config.speculative_config is not None:
        return "speculative decoding, whose drafters read vLLM's own table"
    if not isinstance(config.additional_config, dict):
        return "an additional_config that is not a dictionary"
    return None
