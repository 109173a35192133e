"""Token-major M-RoPE positions, in place of vLLM's table of every request at its longest.

This file does not import vLLM, so that the CUDA kernel can be run with only torch and triton.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from actors.engine.cpu import WORKER as CPU_WORKER

if TYPE_CHECKING:
    from vllm.config import VllmConfig

LAYOUT_KEY = "paceline_mrope_layout"

# For each device: the worker that keeps vLLM's table, and its subclass that does not.
WORKERS = {
    "cpu": (CPU_WORKER, "actors.engine.mrope.cpu_worker.TokenMajorCpuWorker"),
    "cuda": (
        "vllm.v1.worker.gpu_worker.Worker",
        "actors.engine.mrope.cuda_worker.TokenMajorCudaWorker",
    ),
}


def configure(vllm_config: VllmConfig, token_major: bool | None) -> None:
    """Choose the layout of a finished config. `None` means token-major on CPU only.

    Raises `ValueError`, with the config unchanged, if token-major is asked for and cannot be had.
    """
    if not vllm_config.model_config.uses_mrope:
        return
    device = vllm_config.device_config.device_type
    obstacle = _obstacle(vllm_config)
    if token_major and obstacle:
        raise ValueError(
            f"Token-major M-RoPE does not work with {obstacle}. Leave out --token-major-mrope."
        )
    if token_major is None:
        token_major = device == "cpu" and not obstacle

    parallel = vllm_config.parallel_config
    if parallel.worker_cls in WORKERS.get(device, ()):
        stock_worker, token_major_worker = WORKERS[device]
        parallel.worker_cls = token_major_worker if token_major else stock_worker
    # A compiled graph has the strides of the positions baked in, and gives wrong answers for the
    # other layout. vLLM's cache key has no worker in it, but has `additional_config`. The user's
    # own dictionary is left as it was.
    if isinstance(vllm_config.additional_config, dict):
        layout = "token-major" if token_major else "axis-major"
        vllm_config.additional_config = {**vllm_config.additional_config, LAYOUT_KEY: layout}


def _obstacle(config: VllmConfig) -> str | None:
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
