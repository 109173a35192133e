"""A simulated rank, less the choice of what goes into each step.

Decodes are kept as totals, so a step costs the same to simulate however many streams it carries.
"""

import abc
import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from scheduler.simulation.cache import BlockRun, Cache
from scheduler.simulation.host_caches import HostTier
from scheduler.simulation.job import Job
from scheduler.simulation.judging.scoring import GAP_BINS_PER_MS, Judge
from scheduler.simulation.workload import Profile
from scheduler.step_time import StepShape, attention_pairs
from scheduler.targets import is_stall

# With nothing to compute, an engine looks this often at the copies that it waits for.
POLL_MS = 5.0


class Joined(NamedTuple):
    """The engine's counters when a job began to decode. Its progress is the difference."""

    steps: int
    slow_steps: int
    stalls: int


def _noise(deviation: float, seed: int) -> Iterator[float]:
    generator = np.random.default_rng(seed)
    while True:
        yield from generator.normal(1, deviation, 1024).clip(0.1).tolist()


class SimulatedEngine(abc.ABC):
    """Holds one rank's jobs, each waiting, loading, prefilling or decoding, and its caches."""

    def __init__(self, profile: Profile, span_tokens: int, score: Judge, seed: int) -> None:
        self.profile = profile
        self.cache = Cache(profile.total_blocks, profile.block_size, span_tokens)
        self.host: HostTier | None = None
        self.waiting: deque[Job] = deque()
        self.loading: dict[Job, float] = {}
        """Each has the blocks for its prefix, and the time when they are filled."""
        self.prefilling: list[Job] = []
        self.decoding: dict[Job, Joined] = {}
        self.context_tokens = 0
        self.step_ends_ms = math.inf
        self.chunks: list[tuple[Job, int]] = []
        """The current step's work, beside one token for each of `decoding`."""
        self.stall_ms = 0.0
        """What the current step takes beyond its computing, to load adapters."""
        self._score = score
        self._noise = _noise(profile.step_noise, seed)
        self._steps = 0
        # For each gap target, the steps so far that exceeded it, and that were stalls.
        self._slow_steps = dict.fromkeys([*score.gap_targets_ms, math.inf], 0)
        self._stalls = self._slow_steps.copy()
        self._best_effort_decodes = 0
        self._step_ms = self._last_step_ended_ms = self._now_ms = 0.0
        self._shape = StepShape()
        self._finishing: defaultdict[int, list[Job]] = defaultdict(list)
        # How many decodes need a new block at each step, modulo the block size.
        self._crossings = [0] * profile.block_size

    @abc.abstractmethod
    def _schedule(self, now_ms: float) -> None:
        """Takes the decodes' blocks, and calls `_compute` for each chunk."""

    @property
    def requests(self) -> int:
        return len(self.waiting) + len(self.loading) + len(self.prefilling) + len(self.decoding)

    @property
    def stepping(self) -> bool:
        return self.step_ends_ms < math.inf

    def add(self, job: Job) -> None:
        self.waiting.append(job)

    def abort(self, job: Job) -> None:
        self._take_out(job)

    def _take_out(self, job: Job) -> None:
        if job in self.decoding:
            self._stop_decoding(job)
            self._release(job)
        elif job in self.prefilling:
            self.prefilling.remove(job)
            self.chunks = [chunk for chunk in self.chunks if chunk[0] is not job]
            self._release(job)
        elif job in self.loading:
            del self.loading[job]
            self._release(job)
        else:
            self.waiting.remove(job)

    def fill_step(self, now_ms: float) -> StepShape:
        self.stall_ms = 0.0
        self.chunks, self._now_ms = [], now_ms
        if self.loading:
            for job in [job for job, ends_ms in self.loading.items() if ends_ms <= now_ms]:
                del self.loading[job]
                self.prefilling.append(job)
        self._schedule(now_ms)
        prefill_tokens, pairs = 0, 0.0
        decodes, context_tokens = len(self.decoding), self.context_tokens
        for job, tokens in self.chunks:
            if tokens == 1 and job.computed == job.tokens and (job.generated or job.handed_over):
                decodes += 1
                context_tokens += job.computed
            else:
                prefill_tokens += tokens
                pairs += attention_pairs(job.computed - tokens, tokens)
        self._shape = StepShape(prefill_tokens, decodes, context_tokens, pairs)
        return self._shape

    def true_ms(self, shapes: Sequence[StepShape]) -> float:
        """The time of a step in which each rank has one of these, with the device's noise."""
        shapes = [shape for shape in shapes if shape.prefill_tokens or shape.decodes]
        return self.profile.step_ms(shapes) * next(self._noise) if shapes else POLL_MS

    def run_for(self, step_ms: float) -> None:
        self._step_ms, self.step_ends_ms = step_ms, self._now_ms + step_ms
        # The decodes have their blocks, so from here on they count as one token further.
        self._steps += 1
        self.context_tokens += len(self.decoding)

    def end_step(self) -> None:
        score = self._score
        now_ms = self._now_ms = self._last_step_ended_ms = self.step_ends_ms
        self.step_ends_ms = math.inf
        judged = len(self.decoding) - self._best_effort_decodes
        score.gaps[int(self._step_ms * GAP_BINS_PER_MS)] += judged
        if score.endless:
            score.endless.output_tokens += self._best_effort_decodes
        if self._step_ms > score.gap_ms:
            for gap_ms in score.gap_targets_ms:
                self._slow_steps[gap_ms] += self._step_ms > gap_ms
                self._stalls[gap_ms] += is_stall(self._step_ms, gap_ms)
        for job in self._finishing.pop(self._steps, ()):
            self._stop_decoding(job)
            self._finish(job)
        for job, _ in self.chunks:
            if job.computed == job.tokens:
                self.prefilling.remove(job)
                score.token(job, now_ms)
                if job.generated == job.request.output_tokens:
                    self._finish(job)
                else:
                    self._start_decoding(job)

    def skip_decode_steps(self, until_ms: float) -> None:
        """Ends and begins steps, for as long as they end before `until_ms` and only decode.

        The outcome is that of stepping a rank alone, at a third of the cost. It stops at any
        step that needs more: one that is slow, finishes a job or leaves too few blocks.
        """
        if self.chunks or self.requests > len(self.decoding) or self._best_effort_decodes:
            return
        curve_ms, noise = self.profile.step_time.step_ms, self._noise
        gaps, gap_ms = self._score.gaps, self._score.gap_ms
        finishing, crossings, decodes = self._finishing, self._crossings, len(self.decoding)
        steps, step_ms, ends_ms = self._steps, self._step_ms, self.step_ends_ms
        context_tokens, free_blocks = self.context_tokens, self.cache.free_blocks
        while ends_ms < until_ms and step_ms <= gap_ms and steps not in finishing:
            if (blocks := crossings[steps % len(crossings)]) > free_blocks:
                break
            free_blocks -= blocks
            gaps[int(step_ms * GAP_BINS_PER_MS)] += decodes
            self._last_step_ended_ms = ends_ms
            step_ms = curve_ms(StepShape(0, decodes, context_tokens)) * next(noise)
            ends_ms += step_ms
            steps += 1
            context_tokens += decodes
        self._steps, self._step_ms, self.step_ends_ms = steps, step_ms, ends_ms
        self.context_tokens = context_tokens
        self.cache.take(self.cache.free_blocks - free_blocks)

    @property
    def _decode_blocks(self) -> int:
        """The new blocks that the decodes need for the next step."""
        return self._crossings[self._steps % self.cache.block_size]

    def find(self, job: Job) -> tuple[list[BlockRun], Sequence[int], int]:
        """The runs that a waiting job would reuse, the keys that it would load, and the tokens."""
        keys = job.request.prefix_keys
        runs, found = self.cache.find(keys, job.tokens, job.holding)
        if self.host is None or (runs and runs[-1].key is None):
            return runs, (), found
        spans = runs[-1].end_span if runs else 0
        return runs, *self.cache.further(keys, spans, job.tokens, self.host.held)

    def _start(self, job: Job) -> bool:
        """Moves a waiting job in, on top of what it finds cached. False if it must first load."""
        cache, (runs, to_load, found) = self.cache, self.find(job)
        on_device = sum([run.blocks for run in runs])
        cache.adopt(runs, job.holding)
        job.computed = max(found, job.request.cached_tokens)
        job.holding.owed_blocks = cache.blocks(job.computed) - on_device
        if not job.generated:
            job.found_tokens = job.computed
            job.loaded_tokens = found - on_device * cache.block_size
        self.waiting.remove(job)
        if self.host:
            self.host.began(job, to_load)
        if to_load:
            load_ms = job.holding.owed_blocks * cache.block_size * self.profile.load_token_ms
            self.loading[job] = max([self._now_ms, *self.loading.values()]) + load_ms
        else:
            self.prefilling.append(job)
        return not to_load

    def _blocks_to_compute(self, job: Job, tokens: int) -> int:
        held_blocks = self.cache.blocks(job.computed) - job.holding.owed_blocks
        return self.cache.blocks(job.computed + tokens) - held_blocks

    def _compute(self, job: Job, tokens: int) -> None:
        """With no `tokens`, it takes the blocks for a load."""
        self.cache.take(self._blocks_to_compute(job, tokens))
        job.holding.owed_blocks = 0
        job.computed += tokens
        if job.request.prefix_keys:
            self.cache.publish(job.request.prefix_keys, job.computed, job.holding)
        if tokens:
            self.chunks.append((job, tokens))

    def _preempt(self, job: Job) -> None:
        self._take_out(job)
        job.computed = 0
        self._requeue(job)
        self._score.preemptions += not job.best_effort

    def _requeue(self, job: Job) -> None:
        self.waiting.appendleft(job)

    def _start_decoding(self, job: Job) -> None:
        gap_ms = job.gap_ms
        self.decoding[job] = Joined(self._steps, self._slow_steps[gap_ms], self._stalls[gap_ms])
        self._best_effort_decodes += job.best_effort
        self.context_tokens += job.tokens
        self._crossings[(self._steps - job.computed) % self.cache.block_size] += 1
        self._finishing[self._steps + job.request.output_tokens - job.generated].append(job)

    def _stop_decoding(self, job: Job) -> None:
        """Takes a job out of the totals, and brings its own counts up to date."""
        joined = self.decoding.pop(job)
        self._best_effort_decodes -= job.best_effort
        self._crossings[(joined.steps - job.computed) % self.cache.block_size] -= 1
        last_step = joined.steps + job.request.output_tokens - job.generated
        if last_step in self._finishing:
            self._finishing[last_step].remove(job)
        steps = self._steps - joined.steps
        job.computed += steps
        self.context_tokens -= job.tokens + steps
        # A step that is cut short has taken its blocks, but yields no token.
        job.generated += steps - self.stepping
        job.slow_gaps += self._slow_steps[job.gap_ms] - joined.slow_steps
        job.stalls += self._stalls[job.gap_ms] - joined.stalls
        job.last_token_ms = self._last_step_ended_ms

    def _release(self, job: Job) -> None:
        runs, free_blocks = job.holding.spans, self.cache.free_blocks
        self.cache.release(job.computed, job.holding)
        if self.host:
            self.host.released(job, runs, self.cache.free_blocks - free_blocks, self._now_ms)

    def _finish(self, job: Job) -> None:
        self._release(job)
        self._score.finish(job)
