"""Binds the engine to the NUMA node of its GPUs.

vLLM starts its own engine process under `numactl`. This one is already running by the time that
vLLM can choose the node, so it applies the same options to itself. vLLM still binds each rank.
"""

import contextlib
import ctypes
import os
from pathlib import Path
from typing import TypeVar

import psutil
from vllm.config import VllmConfig
from vllm.utils import numa_utils
from vllm.utils.cpu_resource_utils import parse_id_list

from actors.config.settings import StartupError
from actors.engine.cpu import NO_GPUS

T = TypeVar("T")

NODES = Path("/sys/devices/system/node")


def bind(config: VllmConfig) -> None:
    parallel = config.parallel_config
    parallel.numa_bind_nodes = _for_own_gpus(parallel.numa_bind_nodes, "--numa-bind-nodes")
    parallel.numa_bind_cpus = _for_own_gpus(parallel.numa_bind_cpus, "--numa-bind-cpus")
    # With one GPU the model runs in this process, so it takes a rank's binding.
    kind = "worker" if parallel.world_size == 1 else "EngineCore"
    with numa_utils.configure_subprocess(config, 0, parallel.data_parallel_rank_local, kind):
        # Relies on vLLM passing numactl's options to its wrapper script in this variable.
        options = os.environ.get(numa_utils._NUMACTL_ARGS_ENV, "")
    for option in options.split():
        name, _, ids = option.partition("=")
        if name == "--physcpubind":
            _run_on(parse_id_list(ids))
        elif name == "--cpunodebind":
            lists = ((NODES / f"node{node}/cpulist").read_text() for node in parse_id_list(ids))
            _run_on([cpu for cpus in lists for cpu in parse_id_list(cpus.strip())])
        else:
            _allocate_on(ids, strictly=name == "--membind")


def _for_own_gpus(by_gpu: list[T] | None, flag: str) -> list[T] | None:
    """A flag lists the machine's GPUs. vLLM counts only those that Ray left visible."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if by_gpu is None or not visible or visible == NO_GPUS:
        return by_gpu
    try:
        return [by_gpu[int(gpu)] for gpu in visible.split(",")]
    except (IndexError, ValueError):
        raise StartupError(
            f"{flag} has no entry for this replica's GPUs ({visible}). List every GPU of the "
            "machine by its number, or give --numa-bind alone."
        ) from None


def _run_on(cpus: list[int]) -> None:
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cpus)


def _allocate_on(nodes: str, *, strictly: bool) -> None:
    """Applies to this thread, which loads the model, and to all that it starts."""
    libnuma = numa_utils.get_libnuma()
    if not strictly and nodes.isdigit():
        libnuma.numa_set_preferred(int(nodes))
        return
    libnuma.numa_parse_nodestring.restype = ctypes.c_void_p
    mask = ctypes.c_void_p(libnuma.numa_parse_nodestring(nodes.encode()))
    (libnuma.numa_set_membind if strictly else libnuma.numa_set_preferred_many)(mask)
