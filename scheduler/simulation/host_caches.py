"""Simulated host caches: vLLM's own, and Paceline's. Both hold a `Cache`'s runs of blocks."""

import abc
from collections import OrderedDict, deque
from collections.abc import Sequence

from scheduler.simulation.cache import BlockRun, Cache
from scheduler.simulation.job import Job
from scheduler.simulation.workload import Profile
from scheduler.worker.held_keys import HeldKeys
from scheduler.worker.host_cache import Context, HostCache


class HostTier(abc.ABC):
    """Holds the blocks of each key that it has."""

    def __init__(self, total_blocks: int) -> None:
        self.held: OrderedDict[int, int] = OrderedDict()
        self._free_blocks = total_blocks

    @abc.abstractmethod
    def began(self, job: Job, loaded: Sequence[int]) -> None:
        """A job has taken its prefix, of which it loads these keys."""

    @abc.abstractmethod
    def released(self, job: Job, runs: Sequence[BlockRun], freed: int, now_ms: float) -> None:
        """A job has let go of its runs, which left `freed` blocks idle."""

    def evicting(self, key: int, blocks: int) -> None:  # noqa: B027 - Only one kind acts on it.
        """The device is about to reuse a run's blocks."""


class StockHostTier(HostTier):
    """Evicts the least recently used. Its copies take no time, and it never misses one.

    By default it holds all that was computed. When `lazy`, it takes a run only as the device evicts
    it, and lets go of what it loads.
    """

    def __init__(self, total_blocks: int, lazy: bool) -> None:
        super().__init__(total_blocks)
        self._lazy = lazy

    def began(self, job: Job, loaded: Sequence[int]) -> None:
        for key in loaded if self._lazy else ():
            self._free_blocks += self.held.pop(key)

    def released(self, job: Job, runs: Sequence[BlockRun], freed: int, now_ms: float) -> None:
        for run in () if self._lazy else reversed(runs):
            self._store(run.key or 0, run.blocks)

    def evicting(self, key: int, blocks: int) -> None:
        if self._lazy:
            self._store(key, blocks)

    def _store(self, key: int, blocks: int) -> None:
        self._free_blocks += self.held.pop(key, 0) - blocks
        self.held[key] = blocks
        while self._free_blocks < 0:
            self._free_blocks += self.held.popitem(last=False)[1]


class PacedHostTier(HostTier):
    """Carries out what the real `HostCache` decides. A copy takes as long as a load."""

    def __init__(self, profile: Profile, cache: Cache, reported: HeldKeys) -> None:
        super().__init__(profile.host_tokens // profile.block_size)
        self._policy: HostCache[int] = HostCache(profile.kv_tokens)
        self._cache = cache
        self._reported = reported
        self._block_ms = profile.load_token_ms * profile.block_size
        self._copies: deque[tuple[float, Context[int]]] = deque()

    @property
    def unsaved_blocks(self) -> int:
        return self._cache.blocks(self._policy.unsaved_tokens)

    def arrived(self, job: Job, now_ms: float) -> None:
        self._policy.returned(job.hint.session, now_ms)

    def began(self, job: Job, loaded: Sequence[int]) -> None:
        keys = dict.fromkeys(job.request.prefix_keys)
        self._policy.began(job.id, keys, job.hint.session, job.computed)

    def released(self, job: Job, runs: Sequence[BlockRun], freed: int, now_ms: float) -> None:
        keys, freed_tokens = [run.key or 0 for run in runs], freed * self._cache.block_size
        self._policy.ended(job.id, keys, job.hint, job.computed, freed_tokens, now_ms)

    def save(self, wanted_blocks: int, now_ms: float) -> None:
        policy, cache, copies = self._policy, self._cache, self._copies
        free, wanted = cache.free_blocks * cache.block_size, wanted_blocks * cache.block_size
        while saving := policy.next_to_save(free, wanted):
            context, missing = saving
            blocks = self._store({key: cache.blocks_of(key) for key in missing if key in cache})
            starts_ms = max(copies[-1][0], now_ms) if copies else now_ms
            copies.append((starts_ms + blocks * self._block_ms, context))
        while copies and copies[0][0] <= now_ms:
            policy.saved(copies.popleft()[1])

    def _store(self, runs: dict[int, int]) -> int:
        """Takes as many of the runs as fit, and returns their blocks."""
        if (lacking := sum(runs.values()) - self._free_blocks) > 0:
            victims = self._policy.victims(lacking, lambda key: max(self.held[key], 1))
            self._reported.dropped(victims)
            for key in victims:
                self._free_blocks += self.held.pop(key)
                self._policy.dropped(key)
        stored, free_blocks = [], self._free_blocks
        for key, blocks in runs.items():
            if blocks > self._free_blocks:
                break
            self._free_blocks -= blocks
            self.held[key] = blocks
            self._policy.stored(key)
            stored.append(key)
        self._reported.stored(stored)
        return free_blocks - self._free_blocks
