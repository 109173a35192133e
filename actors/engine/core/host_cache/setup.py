"""Works out how large a host cache this replica can have, and asks vLLM for it."""

import os
import shutil
from typing import NamedTuple

import psutil
from vllm.config import KVTransferConfig, VllmConfig
from vllm.utils.import_utils import import_pynvml

from actors.common import resources
from actors.config.settings import EngineSettings
from actors.engine.core.connectors import SHARED_MEMORY
from scheduler.worker.sizing import GB, host_cache_bytes_for

# A smaller one holds too few contexts to be worth its copies.
LEAST_AUTO_BYTES = 4 * GB
# The rest of /dev/shm is for Ray, and for the queues between vLLM's ranks.
SHARE_OF_SHARED_MEMORY = 0.9


class Sized(NamedTuple):
    bytes: int = 0
    why_not: str | None = None
    """Why it has none, if the operator would expect one."""


def size_for(settings: EngineSettings, config: VllmConfig) -> Sized:
    """`config` is the replica's without a host cache."""
    asked = settings.host_cache_bytes
    if asked == 0 or (asked is None and not settings.gpus):
        return Sized(0, settings.host_cache_fault)
    if reason := _unsuited(settings, config):
        return Sized(0, reason if asked or settings.layout.splits_ranks else None)

    try:
        share = min(settings.node_share, _share_of_gpus(settings.gpus))
    except import_pynvml().NVMLError as error:
        return Sized(0, f"NVML cannot count the GPUs that share this node's memory ({error})")
    memory, machine = resources.memory_bytes(), psutil.virtual_memory()
    room = {"memory": min(memory * share, machine.available)}
    if settings.gpus:
        shared = shutil.disk_usage(SHARED_MEMORY)
        room[str(SHARED_MEMORY)] = SHARE_OF_SHARED_MEMORY * min(shared.total * share, shared.free)
    if asked is None:
        if "KUBERNETES_SERVICE_HOST" in os.environ and memory == machine.total:
            return Sized(0, "its pod has no memory limit to size one by")
        room["memory"] = host_cache_bytes_for(memory, machine.available, share, settings.gpus)
    scarce = min(room, key=room.__getitem__)
    if room[scarce] < (least := asked or LEAST_AUTO_BYTES):
        spare = f"{room[scarce] / GB:.1f} GB"
        return Sized(0, f"its share of {scarce} has {spare} to spare, of {least / GB:.1f} needed")
    return Sized(asked or int(room[scarce]))


def _unsuited(settings: EngineSettings, config: VllmConfig) -> str | None:
    if config.kv_transfer_config is not None:
        return "its flags name a KV connector, which takes that place"
    if settings.layout.splits_ranks:
        return "a rank that spans nodes (--nnodes) cannot use one"
    if config.model_config.runner_type != "generate" or config.model_config.is_encoder_decoder:
        return "this kind of model cannot use one"
    return None if config.cache_config.enable_prefix_caching else "prefix caching is off"


def _share_of_gpus(gpus: int) -> float:
    """Of all that the machine or the container has, whichever of them this process may use."""
    if not gpus:
        return 1.0
    nvml = import_pynvml()
    nvml.nvmlInit()
    try:
        return float(gpus / nvml.nvmlDeviceGetCount())
    finally:
        nvml.nvmlShutdown()


def connector_for(size_bytes: int) -> KVTransferConfig:
    return KVTransferConfig(
        kv_connector="HostCacheConnector",
        kv_connector_module_path="actors.engine.core.host_cache.connector",
        kv_role="kv_both",
        kv_load_failure_policy="recompute",
        kv_connector_extra_config={"cpu_bytes_to_use": size_bytes},
    )
