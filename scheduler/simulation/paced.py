"""A simulated Paceline worker: the real `Pacer` over the simulated engine."""

import functools
import math
from collections import deque
from collections.abc import Callable, Sequence
from itertools import chain

from scheduler.messages import Report
from scheduler.simulation.engine import SimulatedEngine
from scheduler.simulation.host_caches import PacedHostTier
from scheduler.simulation.job import Job
from scheduler.simulation.judging.scoring import Judge
from scheduler.simulation.workload import MAX_TOKENS, Profile
from scheduler.step_time import StepShape
from scheduler.targets import Targets
from scheduler.worker.adapters import AdapterCache
from scheduler.worker.best_effort import Work
from scheduler.worker.chunks import Chunk, Decodes, Prefill
from scheduler.worker.kv_space import Room
from scheduler.worker.lockstep.pacer import RankPacer
from scheduler.worker.pacer import Pacer
from scheduler.worker.planning import Survey, plan_step
from scheduler.worker.reports import Reporter

# A GPU reports a step's time with the output of the second step after it.
TIMING_LAG_STEPS = 2

Observe = Callable[[StepShape, float], None]


class PacedEngine(SimulatedEngine):
    """Its pacer never sees the device's curve. It learns from noisy step times that come late."""

    def __init__(
        self,
        profile: Profile,
        span_tokens: int,
        score: Judge,
        seed: int,
        targets: Targets,
        rank: int = 0,
    ) -> None:
        super().__init__(profile, span_tokens, score, seed)
        terms = targets, profile.chunk_size, profile.block_size, None, span_tokens
        self.pacer = RankPacer(rank, profile.ranks, *terms) if profile.ranks > 1 else Pacer(*terms)
        self.pacer.attach_token_ms = 0.0  # No simulated host takes time, ours or a peer's.
        sizes = profile.total_blocks, profile.max_sequences
        self.reporter = Reporter(
            self.pacer, "", *sizes, None, profile.host_tokens, profile.load_token_ms
        )
        self._host = None
        if profile.host_tokens:
            self.host = self._host = PacedHostTier(profile, self.cache, self.reporter.keys)
        self._wanted_blocks = 0
        self.total_blocks = profile.total_blocks
        self.best_effort_requests = 0
        self._best_effort_streams: dict[Job, None] = {}
        """Oldest first. Those that are not in `decoding` are sitting steps out."""
        self._decoding_prompt_tokens = 0
        self._untimed: deque[Callable[[], None]] = deque()
        slots = profile.adapter_slots
        self._adapters = AdapterCache(slots, slots) if slots else None
        self._read_at_ms: dict[int, float] = {}
        if not rank:
            self._calibrate()

    @property
    def paused(self) -> int:
        return len(self._best_effort_streams) - self._best_effort_decodes

    @property
    def requests(self) -> int:
        return super().requests + self.paused

    def add(self, job: Job) -> None:
        super().add(job)
        self.reporter.keys.arrived(job.request.prefix_keys)
        if self._host:
            self._host.arrived(job, self._now_ms)
        if job.best_effort:
            self.best_effort_requests += 1
        else:
            self.pacer.arrived(job.service_class)

    def abort(self, job: Job) -> None:
        self._take_out(job)
        self._forget(job)

    def fill_step(self, now_ms: float) -> StepShape:
        self.pacer.ran(shape := super().fill_step(now_ms))
        return shape

    def end_step(self) -> None:
        if any(self._shape):
            self._time(self._shape, self._step_ms - self.stall_ms, self.pacer.observe)
        super().end_step()

    def skip_decode_steps(self, until_ms: float) -> None:
        """Skips nothing, because the pacer learns from every step."""

    def report(self, now_ms: float, snapshot: bool = False) -> Report:
        cache = self.cache
        if cache.changed_keys:
            self.reporter.keys.computed([key for key in cache.changed_keys if key in cache])
            self.reporter.keys.evicted([key for key in cache.changed_keys if key not in cache])
            cache.changed_keys.clear()
        timely, others = self._work([*self.prefilling, *self.loading, *self.waiting])
        jobs = chain(self.decoding, self.prefilling, self.loading, self.waiting)
        in_use = (job.request.adapter for job in jobs if not job.best_effort)
        return self.reporter.report(
            *timely,
            cache.free_blocks,
            now_ms,
            best_effort=others,
            adapters=self._adapters.report(in_use) if self._adapters else None,
            snapshot=snapshot,
        )

    def _calibrate(self) -> None:
        longest, timer = self.profile.kv_tokens - 8, self.pacer.timer
        for round_ in self.pacer.calibration(longest, self.profile.max_sequences):
            for shape in round_.steps():
                shapes = [shape] * round_.ranks
                self._time(timer.step_time.together(shapes), self.true_ms(shapes), timer.observe)

    def _time(self, shape: StepShape, step_ms: float, observe: Observe) -> None:
        self._untimed.append(functools.partial(observe, shape, step_ms))
        if len(self._untimed) > TIMING_LAG_STEPS:
            self._untimed.popleft()()

    def _schedule(self, now_ms: float) -> None:
        self.pacer.tick()
        if self._host:
            self._host.save(self._wanted_blocks, now_ms)
            self._wanted_blocks = 0
        self._preempt_until_decodes_fit()
        if not (self.waiting or self.prefilling or self.best_effort_requests):
            self.cache.take(self._decode_blocks)
            return
        chunks = self._plan(now_ms)
        jobs = {job.id: job for job in (*self.prefilling, *self.waiting)}
        if self._adapters and self._load([jobs[chunk.id].request.adapter for chunk in chunks]):
            chunks = []  # The copy to the device takes their time.
        # Before any block is taken, which could evict a prefix that the plan counts on.
        for chunk in chunks:
            if jobs[chunk.id] not in self.prefilling:
                self._start(jobs[chunk.id])
        self.cache.take(self._decode_blocks)
        for chunk in chunks:
            job = jobs[chunk.id]
            tokens = min(chunk.tokens, job.tokens - job.computed)
            self._compute(job, 0 if job in self.loading else tokens)

    def _plan(self, now_ms: float) -> list[Chunk]:
        chunks, streams, _ = plan = plan_step(self.pacer, self, now_ms)
        if self._host:
            self._wanted_blocks = plan.wanted_blocks(self.pacer)
        if streams != self._best_effort_decodes:
            for index, job in enumerate(self._best_effort_streams):
                if (index < streams) != (job in self.decoding):
                    (self._start_decoding if index < streams else self._stop_decoding)(job)
            self._preempt_until_decodes_fit()
        return chunks

    def survey(self) -> Survey:
        preemptible = bool(self.best_effort_requests and self._newest_best_effort())
        jobs = [*self.prefilling, *self.waiting]
        if self._adapters:
            jobs = [job for job in jobs if self._is_read(job.request.adapter)]
        return Survey(*self._work(jobs), self._room(), preemptible)

    def preempt_best_effort(self) -> bool:
        if victim := self._newest_best_effort():
            self._preempt(victim)
        return victim is not None

    def _room(self) -> Room:
        running = len(self.decoding) + len(self.prefilling) + len(self.loading) + self.paused
        # vLLM's token budget holds a chunk beside every decode.
        budget_tokens = self.profile.chunk_size + self.profile.max_sequences - len(self.decoding)
        room = Room(self.cache.free_blocks, self.profile.max_sequences - running, budget_tokens)
        if self._host:
            claimed = sum(map(self.pacer.reservations.to_finish, self._prefills([*self.loading])))
            room = room._replace(
                free_blocks=room.free_blocks - claimed, unsaved_blocks=self._host.unsaved_blocks
            )
        if self._adapters is None:
            return room
        return room._replace(adapters=self._running_adapters(), adapter_slots=self._adapters.slots)

    def _running_adapters(self) -> frozenset[int]:
        jobs = chain(self.decoding, self.prefilling, self.loading, self._best_effort_streams)
        return frozenset([job.request.adapter for job in jobs]) - {0}

    def _is_read(self, adapter: int) -> bool:
        """One is read at a time, and no more are held than there are slots."""
        if not adapter or not self._adapters or self._adapters.use(adapter):
            return True
        reads = self._read_at_ms
        if adapter not in reads and len(reads) < self._adapters.slots:
            reads[adapter] = max([self._now_ms, *reads.values()]) + self.profile.adapter_read_ms
        return reads.get(adapter, math.inf) <= self._now_ms

    def _load(self, planned: Sequence[int]) -> bool:
        """Says whether any of these adapters was new."""
        assert self._adapters is not None
        for adapter in planned:
            if self._read_at_ms.pop(adapter, None) is not None:
                self._adapters.make_room(self._running_adapters().union(planned))
                self._adapters.loaded(adapter, self.profile.adapter_load_ms)
                self.stall_ms += self.profile.adapter_load_ms
        return self.stall_ms > 0

    def _preempt_until_decodes_fit(self) -> None:
        while self._decode_blocks > self.cache.free_blocks:
            if not self.preempt_best_effort():
                self._preempt(next(reversed(self.prefilling or self.decoding)))
                self.pacer.preempted()

    def _newest_best_effort(self) -> Job | None:
        prompts = [job for job in self.prefilling if job.best_effort]
        return next(reversed(prompts or self._best_effort_streams), None)

    def _work(self, jobs: Sequence[Job]) -> tuple[Work, Work | None]:
        """The requests with a latency target, and the best-effort ones if there are any."""
        decodes, context_tokens = len(self.decoding), self.context_tokens
        others = None
        if self.best_effort_requests:
            streams = []
            for job in self._best_effort_streams:
                length = job.tokens
                if joined := self.decoding.get(job):
                    length += self._steps - joined.steps
                    context_tokens -= length
                streams.append((length, MAX_TOKENS + job.request.prompt_tokens - length))
            decodes -= self._best_effort_decodes
            lengths, unwritten = sum([n for n, _ in streams]), sum([n for _, n in streams])
            prompts = self._prefills([job for job in jobs if job.best_effort])
            others = Work(Decodes(len(streams), lengths, unwritten, streams=streams), prompts)
            jobs = [job for job in jobs if not job.best_effort]
        unwritten = max(MAX_TOKENS * decodes - context_tokens + self._decoding_prompt_tokens, 0)
        return Work(Decodes(decodes, context_tokens, unwritten), self._prefills(jobs)), others

    def _prefills(self, jobs: Sequence[Job]) -> list[Prefill]:
        cache, prefills = self.cache, []
        for job in jobs:
            if started := job in self.prefilling or job in self.loading:
                held_blocks = cache.blocks(job.computed)
            else:
                runs, _, found = self.find(job)
                job.computed = max(found, job.request.cached_tokens)
                held_blocks = cache.blocks_in_use(runs)
            prefills.append(_prefill(job, held_blocks, started))
        return prefills

    def _start_decoding(self, job: Job) -> None:
        super()._start_decoding(job)
        if job.best_effort:
            self._best_effort_streams.setdefault(job)
        else:
            self._decoding_prompt_tokens += job.request.prompt_tokens

    def _stop_decoding(self, job: Job) -> None:
        super()._stop_decoding(job)
        if not job.best_effort:
            self._decoding_prompt_tokens -= job.request.prompt_tokens

    def _take_out(self, job: Job) -> None:
        if job in self._best_effort_streams and job not in self.decoding:
            self._release(job)
        else:
            super()._take_out(job)

    def _release(self, job: Job) -> None:
        super()._release(job)
        self._best_effort_streams.pop(job, None)

    def _finish(self, job: Job) -> None:
        self._forget(job)
        super()._finish(job)

    def _forget(self, job: Job) -> None:
        self.reporter.keys.left(job.request.prefix_keys)
        if job.best_effort:
            self.best_effort_requests -= 1
        else:
            self.pacer.left(job.service_class)


def _prefill(job: Job, held_blocks: int, started: bool) -> Prefill:
    return Prefill(
        id=job.id,
        tokens=job.tokens,
        computed_tokens=job.computed,
        max_tokens=MAX_TOKENS,
        due_ms=job.due_ms,
        held_blocks=held_blocks,
        started=started,
        generated_tokens=job.generated,
        priority=job.request.priority,
        prefix_keys=job.request.prefix_keys,
        adapter=job.request.adapter,
    )
