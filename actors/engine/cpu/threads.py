"""How many threads a rank computes on, and how they wait for one another."""

import ctypes
import os
import threading
from functools import cache

import psutil
from vllm.utils.torch_utils import OMP_NUM_THREADS_SET_BY_VLLM, available_cpu_count


def thread_count(ranks: int) -> int:
    """The operator's OMP_NUM_THREADS, or else the rank's share of the cores that may be used."""
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    if chosen.isdigit() and int(chosen) and OMP_NUM_THREADS_SET_BY_VLLM not in os.environ:
        return int(chosen)
    cores = min(available_cpu_count(), psutil.cpu_count(logical=False) or available_cpu_count())
    return max(cores // ranks, 1)


def should_sleep(runner_type: str, threads: int) -> bool:
    """Whether threads should sleep between operations, where by default they spin.

    Spinning shortens a decode step, whose operations take microseconds. A pooling model has no such
    step, and beside other work a thread would spin on the core that its partner is waiting for.
    """
    operator_chose = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
    return runner_type == "pooling" and threads > 1 and not operator_chose


@cache
def sleep_between_operations() -> None:
    """Has the effect of OMP_WAIT_POLICY=PASSIVE, which is read before the model's kind is known.

    Relies on what GNU OpenMP documents under GOMP_SPINCOUNT: while it has more threads than the
    machine has CPUs, each spins only 100 times. So this starts a team that large, which then sleeps
    for as long as the process lives.
    """
    openmp = ctypes.CDLL("libgomp.so.1")  # The copy that torch has loaded.
    started = threading.Event()

    def keep_idle_team() -> None:
        no_work = ctypes.CDLL(None).getpid
        openmp.GOMP_parallel(no_work, None, (os.cpu_count() or 1) + 1, 0)
        started.set()
        threading.Event().wait()  # A team ends with the thread that started it.

    threading.Thread(target=keep_idle_team, name="idle OpenMP team", daemon=True).start()
    started.wait()
