"""vLLM's own scheduler. A test holds it to the real one's steps.

It is first come first served, except that best-effort requests get a lower priority, as they would
under `--scheduling-policy priority`.
"""

from bisect import insort
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, islice

from scheduler.simulation.engine import SimulatedEngine
from scheduler.simulation.host_caches import HostTier
from scheduler.simulation.job import Job
from scheduler.simulation.judging.scoring import Judge
from scheduler.simulation.replica import SimulatedReplica
from scheduler.simulation.workload import Profile

# vLLM's default `cache_aware_admission_threshold`.
REORDER_ABOVE_USAGE = 0.5


@dataclass(frozen=True)
class StockSettings:
    """vLLM's flags, by their own names."""

    max_num_batched_tokens: int = 8192
    long_prefill_token_threshold: int = 0
    long_prefill_token_threshold_adaptive: bool = False
    cache_aware_admission_window: int = 0
    prefill_schedule_interval: int = 1

    def __str__(self) -> str:
        threshold = f"{self.long_prefill_token_threshold or 'off'}"
        if self.long_prefill_token_threshold_adaptive:
            threshold += " adaptive"
        window = self.cache_aware_admission_window or "off"
        text = f"budget {self.max_num_batched_tokens}, threshold {threshold}, window {window}"
        interval = self.prefill_schedule_interval
        return text + (f", prefill every {interval} steps" if interval > 1 else "")


class StockEngine(SimulatedEngine):
    def __init__(
        self,
        profile: Profile,
        span_tokens: int,
        score: Judge,
        seed: int,
        settings: StockSettings,
        host: HostTier | None = None,
    ) -> None:
        super().__init__(profile, span_tokens, score, seed)
        if host is not None:
            self.host, self.cache.on_evict = host, host.evicting
        self.throttled = False
        """This step is off the cadence of prefill."""
        self._left_some_waiting = False
        self._settings = settings
        self._running: dict[Job, None] = {}
        self._numbers: dict[Job, int] = {}
        """The order of arrival, kept from the first best-effort request on."""
        self._arrivals = count()

    def add(self, job: Job) -> None:
        if job.best_effort and not self._numbers:
            for earlier in (*self._running, *self.waiting):
                self._numbers[earlier] = next(self._arrivals)
        if job.best_effort or self._numbers:
            self._numbers[job] = next(self._arrivals)
            insort(self.waiting, job, key=self._rank)
        else:
            super().add(job)

    def _rank(self, job: Job) -> tuple[bool, int]:
        return job.best_effort, self._numbers[job]

    def _requeue(self, job: Job) -> None:
        if self._numbers:
            insort(self.waiting, job, key=self._rank)
        else:
            super()._requeue(job)

    def _finish(self, job: Job) -> None:
        self._numbers.pop(job, None)
        super()._finish(job)

    def _schedule(self, now_ms: float) -> None:
        if self.host:
            self._running |= dict.fromkeys(self.prefilling)  # Any whose load has just ended.
        defers = self.throttled and self.decoding and not self._left_some_waiting
        if defers or not (self.waiting or self.prefilling):
            blocks = self._decode_blocks
            if blocks <= self.cache.free_blocks:
                self.cache.take(blocks)
                self._left_some_waiting = False
                return
        longest = self._longest_chunk()
        if not self._decodes_are_safe(longest):
            for job in list(self.decoding):
                self._stop_decoding(job)
            self.prefilling = list(self._running)
        self.cache.take(self._decode_blocks)
        budget = self._settings.max_num_batched_tokens - len(self.decoding)
        running = len(self._running)
        budget = self._continue_running(budget, longest)
        if len(self._running) == running:
            self._start_waiting(budget, longest)
            self._left_some_waiting = bool(self.waiting)

    def _longest_chunk(self) -> int:
        settings = self._settings
        threshold, budget = settings.long_prefill_token_threshold, settings.max_num_batched_tokens
        if not threshold or self.requests == 1:
            return budget
        if settings.long_prefill_token_threshold_adaptive:
            return max(threshold, budget // self.requests)
        return threshold

    def _decodes_are_safe(self, longest: int) -> bool:
        """Whether every decode gets its token, so that they need not be visited one by one.

        vLLM serves requests in the order they started, so a prompt can use up a later decode's
        budget or have it preempted.
        """
        if not self.prefilling:
            fit = self._decode_blocks <= self.cache.free_blocks
            return fit and len(self.decoding) <= self._settings.max_num_batched_tokens
        asks = [min(job.tokens - job.computed, longest) for job in self.prefilling]
        if self._decode_blocks + sum(map(self.cache.blocks, asks)) > self.cache.free_blocks:
            return False
        for job in reversed(self._running):
            if job in self.decoding:
                break
            asks.pop()
        return len(self.decoding) + sum(asks) <= self._settings.max_num_batched_tokens

    def _continue_running(self, budget: int, longest: int) -> int:
        for job in list(self.prefilling):
            if budget <= 0:
                break
            if job not in self._running:
                continue
            tokens = min(job.tokens - job.computed, longest, budget)
            while self._blocks_to_compute(job, tokens) > self.cache.free_blocks:
                victim = self._victim()
                budget += sum([taken for other, taken in self.chunks if other is victim])
                self._preempt(victim)
                if victim is job:
                    break
            else:
                self._compute(job, tokens)
                budget -= tokens
        return budget

    def _victim(self) -> Job:
        return (
            max(self._running, key=self._rank) if self._numbers else next(reversed(self._running))
        )

    def _start_waiting(self, budget: int, longest: int) -> None:
        cache = self.cache
        window = self._settings.cache_aware_admission_window
        if window and len(self.waiting) > 1 and not self._numbers:
            self._move_cached_forward()
        while self.waiting and budget > 0 and len(self._running) < self.profile.max_sequences:
            job = self.waiting[0]
            runs, _ = cache.find(job.request.prefix_keys, job.tokens, job.holding)
            claimed = sum([self._blocks_to_compute(j, j.tokens - j.computed) for j in self.loading])
            if cache.blocks(job.tokens) - cache.blocks_in_use(runs) > cache.free_blocks - claimed:
                return
            if not self._start(job):
                self._compute(job, 0)
                continue
            self._running[job] = None
            tokens = min(job.tokens - job.computed, longest, budget)
            self._compute(job, tokens)
            budget -= tokens

    def _move_cached_forward(self) -> None:
        cache = self.cache
        if 1 - cache.free_blocks / cache.total_blocks < REORDER_ABOVE_USAGE:
            return
        window = islice(self.waiting, self._settings.cache_aware_admission_window)
        # A preempted request, which is one with a tail, keeps its place.
        fresh = {slot: job for slot, job in enumerate(window) if job.holding.tail is None}
        best_first = sorted(
            fresh.values(),
            key=lambda job: -cache.find(job.request.prefix_keys, job.tokens, job.holding)[1],
        )
        for slot, job in zip(fresh, best_first, strict=True):
            self.waiting[slot] = job

    def _release(self, job: Job) -> None:
        super()._release(job)
        del self._running[job]


class StockReplica(SimulatedReplica[StockEngine]):
    """Holds the count of steps since it was last idle, by which its ranks time their prefill."""

    def __init__(self, ranks: Sequence[StockEngine], settings: StockSettings) -> None:
        super().__init__(ranks)
        self._interval = settings.prefill_schedule_interval
        self._steps = 0

    def begin_step(self, now_ms: float) -> float:
        if self._interval > 1:
            if not any(rank.decoding or rank.prefilling for rank in self.ranks):
                self._steps = 0
            for rank in self.ranks:
                rank.throttled = self._steps % self._interval != 0
            self._steps += 1
        return super().begin_step(now_ms)
