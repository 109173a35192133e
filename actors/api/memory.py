"""A gateway's memory budget. Each request is charged for what it makes the gateway hold."""

import mmap
import threading

from actors.api.errors import ApiError
from actors.common.resources import memory_bytes

# The rest of a gateway's memory is for vLLM's code and caches, the helper process and Ray's agents.
SHARE_OF_CGROUP = 0.25
# Without a cgroup, several gateways and their engines share the machine's memory.
LARGEST_DEFAULT_BYTES = 8 << 30


def default_budget_bytes() -> int:
    return min(int(SHARE_OF_CGROUP * memory_bytes()), LARGEST_DEFAULT_BYTES)


class MemoryBudget:
    """Two sums of bytes in shared memory: the gateway's, and that of the helper that it forks.

    Each process writes only its own sum. Threads that decode media charge it too.
    """

    def __init__(self, total_bytes: int | None = None) -> None:
        self.total_bytes = total_bytes or default_budget_bytes()
        self._sums = memoryview(mmap.mmap(-1, 16)).cast("q")
        self._own = 0
        self.peak_bytes = 0
        """The most that `own_bytes` has been since this was last set."""
        self.lock = threading.RLock()

    @property
    def used_bytes(self) -> int:
        return sum(self._sums)

    @property
    def own_bytes(self) -> int:
        return self._sums[self._own]

    def add(self, size: int) -> None:
        self._sums[self._own] += size
        self.peak_bytes = max(self.peak_bytes, self.own_bytes)

    def become_helper(self) -> None:
        self._own, self.lock = 1, threading.RLock()
        self.forget_helper()

    def forget_helper(self) -> None:
        self._sums[1] = 0


class MemoryAccount:
    """What one request has been charged. Once closed, it ignores further changes."""

    def __init__(self, budget: MemoryBudget) -> None:
        self.share = 1.0
        """How much of the budget may be in use for a charge to succeed."""
        self._budget = budget
        self.held_bytes = 0
        self._closed = False

    def charge(self, size: int, what: str) -> None:
        """Raises a 413 if the request could never fit, and a 429 if it does not fit now."""
        budget = self._budget
        room = int(self.share * budget.total_bytes)
        with budget.lock:
            if self._closed:
                return
            if self.held_bytes + size > room:
                raise ApiError(
                    413,
                    f"With {what}, this request needs {(self.held_bytes + size) >> 20} MiB, "
                    f"which is over the gateway's limit of {room >> 20} MiB (memory_bytes).",
                )
            if budget.used_bytes + size > room:
                message = f"This gateway has no memory free for {what} (memory_bytes)."
                raise ApiError(429, message, retry_after_s=1)
            self.held_bytes += size
            budget.add(size)

    def release(self, size: int) -> None:
        with self._budget.lock:
            if not self._closed:
                self.held_bytes -= size
                self._budget.add(-size)

    def close(self) -> None:
        with self._budget.lock:
            self.release(self.held_bytes)
            self._closed = True
