"""A simulated Paceline worker: the real `Pacer` over the simulated engine."""

from collections import deque

from scheduler.messages import Report
from scheduler.simulation.engine import SimulatedEngine
from scheduler.simulation.scoring import Job, Score
from scheduler.simulation.workload import MAX_TOKENS, Profile
from scheduler.step_time import StepShape
from scheduler.targets import Targets
from scheduler.worker.chunks import Decodes, Prefill
from scheduler.worker.kv_space import Room
from scheduler.worker.pacer import Pacer
from scheduler.worker.reports import Reporter

# A GPU reports a step's time with the output of the second step after it.
TIMING_LAG_STEPS = 2


class PacedEngine(SimulatedEngine):
    """Its pacer never sees the device's curve. It learns from noisy step times that come late."""

    def __init__(
        self, profile: Profile, span_tokens: int, score: Score, seed: int, targets: Targets
    ) -> None:
        super().__init__(profile, span_tokens, score, seed)
        self.pacer = Pacer(targets, profile.chunk_size, profile.block_size)
        self.reporter = Reporter(self.pacer, "", profile.total_blocks, profile.max_sequences)
        self._decoding_prompt_tokens = 0
        self._untimed: deque[tuple[StepShape, float]] = deque()
        self._calibrate()

    def end_step(self) -> None:
        self._time(self._shape, self._step_ms)
        super().end_step()

    def skip_decode_steps(self, until_ms: float) -> None:
        """Skips nothing, because the pacer learns from every step."""

    def report(self, now_ms: float, snapshot: bool = False) -> Report:
        cache = self.cache
        if cache.changed_keys:
            self.reporter.cached([key for key in cache.changed_keys if key in cache])
            self.reporter.evicted([key for key in cache.changed_keys if key not in cache])
            cache.changed_keys.clear()
        return self.reporter.report(
            self._decodes(), self._prefills(), cache.free_blocks, now_ms, snapshot=snapshot
        )

    def _calibrate(self) -> None:
        longest = self.profile.kv_tokens - 8
        for round_ in self.pacer.calibration(longest, self.profile.max_sequences):
            for shape in round_.steps():
                self._time(shape, self._noisy_ms(shape))

    def _time(self, shape: StepShape, step_ms: float) -> None:
        self._untimed.append((shape, step_ms))
        if len(self._untimed) > TIMING_LAG_STEPS:
            self.pacer.observe(*self._untimed.popleft())

    def _schedule(self, now_ms: float) -> None:
        self.pacer.tick()
        while self._decode_blocks > self.cache.free_blocks:
            self._preempt(next(reversed(self.prefilling or self.decoding)))
            self.pacer.preempted()
        if not self.waiting and not self.prefilling:
            self.cache.take(self._decode_blocks)
            return
        free_sequences = self.profile.max_sequences - len(self.decoding) - len(self.prefilling)
        room = Room(self.cache.free_blocks, free_sequences, self.profile.chunk_size)
        chunks = self.pacer.plan(self._decodes(), room, self._prefills(), now_ms)
        jobs = {job.id: job for job in (*self.prefilling, *self.waiting)}
        # Before any block is taken, which could evict a prefix that the plan counts on.
        for chunk in chunks:
            if jobs[chunk.id] not in self.prefilling:
                self._start(jobs[chunk.id])
        self.cache.take(self._decode_blocks)
        for chunk in chunks:
            self._compute(jobs[chunk.id], chunk.tokens)

    def _decodes(self) -> Decodes:
        generated = self.context_tokens - self._decoding_prompt_tokens
        unwritten = max(MAX_TOKENS * len(self.decoding) - generated, 0)
        return Decodes(len(self.decoding), self.context_tokens, unwritten)

    def _prefills(self) -> list[Prefill]:
        cache = self.cache
        prefills = [_prefill(job, cache.blocks(job.computed), True) for job in self.prefilling]
        for job in self.waiting:
            runs, found = cache.find(job.request.prefix_keys, job.tokens, job.holding)
            job.computed = max(found, job.request.cached_tokens)
            prefills.append(_prefill(job, cache.blocks_in_use(runs), False))
        return prefills

    def _start_decoding(self, job: Job) -> None:
        super()._start_decoding(job)
        self._decoding_prompt_tokens += job.request.prompt_tokens

    def _stop_decoding(self, job: Job) -> None:
        super()._stop_decoding(job)
        self._decoding_prompt_tokens -= job.request.prompt_tokens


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
    )
