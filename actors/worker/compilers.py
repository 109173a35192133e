"""Notices when an engine waits for a kernel to compile, which can take minutes within a step."""

import contextlib

import psutil

# Triton runs ptxas, DeepGEMM runs nvcc, and FlashInfer runs nvcc under ninja.
COMPILERS = ("nvcc", "ptxas", "cicc", "cudafe++", "cc1", "ninja")


class CompilerMeter:
    """Follows compilers' CPU time. An engine's own does not count: it spins on a stuck device."""

    def __init__(self, pid: int) -> None:
        """`pid` is an engine, or the worker that has started it."""
        self._pid = pid
        self._cpu_s = self._read()

    def advanced(self) -> bool:
        """Whether a compiler has done any work for the engine since the last call."""
        before_s, self._cpu_s = self._cpu_s, self._read()
        return self._cpu_s != before_s

    def _read(self) -> float:
        total_s = 0.0
        for process in self._processes():
            with contextlib.suppress(psutil.Error):
                times = process.cpu_times()
                # Children that have ended count too, because ptxas may come and go between calls.
                total_s += times.children_user + times.children_system
                if process.name().startswith(COMPILERS):
                    total_s += times.user + times.system
        return total_s

    def _processes(self) -> list[psutil.Process]:
        """The engine's, and any FlashInfer build: a node's replicas wait on a lock for that."""
        found: set[psutil.Process] = set()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.pid == self._pid or (
                    process.name() == "ninja" and "flashinfer" in process.cwd()
                ):
                    found.update((process, *process.children(recursive=True)))
        return sorted(found, key=lambda process: process.pid)
