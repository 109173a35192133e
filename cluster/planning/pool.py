"""Spreads simulations over all cores.

Each search runs in a thread of this process and sends its runs to one shared pool of processes. A
search sees its runs' results in order, so the number of cores changes only how long it takes.
"""

import functools
import gc
import multiprocessing
import os
import pickle
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from typing import Self, TypeVar

import psutil

from scheduler.simulation.judging.capacity import Scenario, Summaries, Trial, one_by_one
from scheduler.simulation.judging.summary import RunSummary

Item = TypeVar("Item")
Found = TypeVar("Found")

# Runs differ in length, so a lone search keeps this many for each core under way or waiting.
RUNS_AHEAD_PER_CORE = 2


def usable_cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


class SimulationPool:
    """A context manager. Its `run` is a `Runner` for scenarios."""

    def __init__(
        self, cores: int | None = None, on_run: Callable[[Trial], None] | None = None
    ) -> None:
        self._cores = cores or usable_cores()
        self._on_run = on_run
        self._searches: set[int] = set()
        # Each core has a process, so threads within one would only spin against the others.
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        # Forking this process would be unsafe, since it has threads.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        self._processes = ProcessPoolExecutor(self._cores, context, _follow_parent)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._processes.shutdown(cancel_futures=True)

    def each(self, search: Callable[[Item], Found], items: Iterable[Item]) -> list[Found]:
        """Runs a search for each item, all at the same time."""

        def counted(item: Item) -> Found:
            self._searches.add(threading.get_ident())
            try:
                return search(item)
            finally:
                self._searches.discard(threading.get_ident())

        items = list(items)
        threads = ThreadPoolExecutor(len(items))
        try:
            return list(threads.map(counted, items))
        finally:
            # After an error, the other searches end when the pool refuses their next run.
            threads.shutdown(wait=False)

    def map(self, run: Callable[[Item], Found], items: Iterable[Item]) -> list[Found]:
        """Calls `run` on each item, in the pool's processes."""
        return list(self._processes.map(functools.partial(_collected, run), items))

    def run(self, scenario: Scenario, trials: Iterable[Trial]) -> Summaries:
        pickled = pickle.dumps(replace(scenario, runner=one_by_one))
        pending: deque[Future[RunSummary]] = deque()
        try:
            for trial in trials:
                pending.append(self._processes.submit(_summary, pickled, trial))
                if self._on_run:
                    self._on_run(trial)
                share = RUNS_AHEAD_PER_CORE * self._cores // max(len(self._searches), 1)
                while len(pending) >= max(share, 1):
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()


def _follow_parent() -> None:
    """Makes a pool's process end silently on Ctrl-C, and whenever its parent is gone."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=watch, daemon=True).start()
    # A run makes few cycles, and looking for them while it lasts would take a tenth of its time.
    gc.freeze()
    gc.disable()


@functools.lru_cache(maxsize=4)
def _unpickled(pickled: bytes) -> Scenario:
    return pickle.loads(pickled)


def _summary(pickled: bytes, trial: Trial) -> RunSummary:
    return _collected(_unpickled(pickled).summary, trial)


def _collected(run: Callable[[Item], Found], item: Item) -> Found:
    try:
        return run(item)
    finally:
        gc.collect()
