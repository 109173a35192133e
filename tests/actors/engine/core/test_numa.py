import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
from vllm.config import ParallelConfig
from vllm.utils import numa_utils

from actors.config.settings import StartupError
from actors.engine.core import numa

pytestmark = pytest.mark.engine

MPOL_BIND = 2


def bind(**lists):
    numa.bind(SimpleNamespace(parallel_config=ParallelConfig(**lists)))
    return os.sched_getaffinity(0), numa_utils._get_mempolicy()


@pytest.mark.skipif(numa_utils._get_mempolicy() is None, reason="no access to NUMA policies")
def test_the_engine_binds_itself_by_the_entries_of_the_gpu_that_ray_gave_it(monkeypatch, tmp_path):
    (tmp_path / "numactl").symlink_to("/bin/true")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    cpus = os.sched_getaffinity(0)
    lists = {"numa_bind_nodes": [7, 0], "numa_bind_cpus": ["9999", str(max(cpus))]}
    try:
        # The memory policy ends with the thread.
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(bind, **lists).result() == ({max(cpus)}, MPOL_BIND)
        assert psutil.Process().cpu_affinity() == [max(cpus)]
    finally:
        numa._run_on(list(cpus))


def test_a_list_that_omits_the_replica_s_gpu_is_refused(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    with pytest.raises(StartupError, match="List every GPU"):
        bind(numa_bind_nodes=[0])
