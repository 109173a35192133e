"""How many threads a rank has, and when they sleep."""

import ctypes
import os
from pathlib import Path

import psutil
import torch

from actors.engine.cpu import threads


def test_omp_num_threads_sets_the_thread_count_and_otherwise_ranks_share_the_cores(monkeypatch):
    monkeypatch.setattr(threads, "available_cpu_count", lambda: 8)
    monkeypatch.setattr(threads.psutil, "cpu_count", lambda logical: 4)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert [threads.thread_count(ranks) for ranks in (1, 2, 8)] == [4, 2, 1]
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert threads.thread_count(2) == 5


def test_only_a_pooling_model_s_threads_sleep_and_the_operator_s_policy_wins(monkeypatch):
    for name in "OMP_WAIT_POLICY", "GOMP_SPINCOUNT":
        monkeypatch.delenv(name, raising=False)
    assert threads.should_sleep("pooling", 2)
    assert not threads.should_sleep("generate", 2)
    assert not threads.should_sleep("pooling", 1)
    monkeypatch.setenv("OMP_WAIT_POLICY", "ACTIVE")
    assert not threads.should_sleep("pooling", 2)


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def test_the_idle_team_outnumbers_the_cpus_in_the_openmp_that_torch_uses():
    before, team = thread_ids(), torch.get_num_threads()
    threads.sleep_between_operations.__wrapped__()
    assert len(thread_ids() - before) > os.cpu_count()
    assert torch.get_num_threads() == team
    # Other packages may load copies of their own. The bare name must still mean torch's.
    of_torch = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libgomp.so.1"))
    assert ctypes.CDLL("libgomp.so.1")._handle == of_torch._handle
