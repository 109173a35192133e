"""Plans each step of a worker: which prompts get a chunk beside the decodes, and how long."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from scheduler.kv_layout import KVLayout
from scheduler.messages import Grant
from scheduler.step_budget import (
    best_effort_step_ms,
    headroom,
    idle_step_ms,
    least_prefill_ms,
    prefill_share,
    step_limit_ms,
)
from scheduler.step_time import StepShape, StepTime
from scheduler.targets import DEFAULT_CLASS, Targets
from scheduler.tuning import TUNING
from scheduler.worker import calibration
from scheduler.worker.chunks import Chunk, Decodes, Prefill, next_chunk
from scheduler.worker.drafts import longest_draft
from scheduler.worker.fitting import StepTimer
from scheduler.worker.kv_space import Reservations, Room, StepSpace
from scheduler.worker.sharing import leaders_first, shared_tokens
from scheduler.worker.urgency import by_urgency


class Allowance(NamedTuple):
    """What one step can still spend on prefill."""

    tokens: int
    spare_ms: float
    step_tokens: int
    """The tokens that are in the step already."""


class Pacer:
    """One worker's policy. Call `tick` and `observe` for every step, `plan` when prompts wait."""

    rank = 0

    def __init__(
        self,
        targets: Targets,
        chunk_size: int,
        block_size: int,
        kv_layout: KVLayout | None = None,
        span_tokens: int = 0,
        ranks: int = 1,
    ) -> None:
        """`span_tokens` is what each prefix key stands for, or 0 if prefixes are not cached."""
        self.span_tokens = span_tokens
        self.classes: Counter[str] = Counter()
        """How many requests of each class the worker holds, leaving out best-effort ones."""
        self.chunk_size = chunk_size
        self.block_size = block_size
        self.timer = StepTimer(targets, ranks)
        self.reservations = Reservations(block_size, kv_layout)
        self.attach_token_ms = TUNING.first_attach_token_ms
        """What the host takes for each cached token of a prompt that starts, before the step."""
        self.grant: Grant | None = None
        self._grant_ends_ms = -math.inf
        self._plans = 0
        self._round: calibration.Round | None = None

    @property
    def targets(self) -> Targets:
        return self.timer.targets

    @property
    def step_time(self) -> StepTime:
        """What it cuts chunks by."""
        return self.timer.step_time

    @property
    def gap_ms(self) -> float:
        """The gap target of the tightest class that has a request here."""
        return self.targets.tightest_gap(self.classes, self.timer.step_time)

    def arrived(self, service_class: str) -> None:
        self.classes[service_class] += 1

    def left(self, service_class: str) -> None:
        self.classes[service_class] -= 1
        if not self.classes[service_class]:
            del self.classes[service_class]

    def accept(self, grant: Grant, now_ms: float) -> None:
        """Adopts a grant, unless a later one has overtaken it."""
        held = self.grant
        if held is None or (grant.epoch, grant.sequence) > (held.epoch, held.sequence):
            self.grant, self.timer.targets = grant, grant.targets
            self._grant_ends_ms = now_ms + grant.lifetime_ms

    def calibration(self, longest_prompt: int, max_sequences: int) -> Iterator[calibration.Round]:
        """Requests to run at start-up, through `plan` and `observe` like any others."""
        for round_ in calibration.rounds(
            self.timer, self.chunk_size, longest_prompt, max_sequences
        ):
            self._round = round_
            yield round_
        self._round = None

    def ran(self, shape: StepShape) -> None:
        """A step has been scheduled. Only ranks that step together have anyone to tell."""

    def observe(self, shape: StepShape, elapsed_ms: float) -> None:
        self.timer.observe(shape, elapsed_ms)

    def attached(self, tokens: int, host_ms: float) -> None:
        """The prompts that a step starts found this many tokens cached."""
        # Squared, since a short prefix's time is mostly that of the rest of the step's scheduling.
        weight = tokens**2 / (tokens**2 + TUNING.attach_memory_tokens**2)
        self.attach_token_ms += weight * (host_ms / tokens - self.attach_token_ms)

    def tick(self) -> None:
        self.reservations.tick()

    def preempted(self) -> None:
        self.reservations.preempted()

    def reserved_blocks(self, decodes: Decodes) -> int:
        return self.reservations.for_decodes(decodes)

    def due_ms(
        self, prompt_tokens: int, now_ms: float, service_class: str = DEFAULT_CLASS
    ) -> float:
        """The deadline of a request that comes without a placement."""
        targets = self.targets.of(service_class)
        return now_ms + targets.first_token_ms(self.timer.step_time, prompt_tokens)

    def missing_gap(self, decodes: Decodes) -> bool:
        """Whether the decodes alone take longer than the gap target."""
        return decodes.requests > 0 and self._decode_ms(decodes) > self.gap_ms

    def granted_tokens(self, decodes: Decodes, now_ms: float) -> int:
        """What the grant comes to for this batch, at the start of a prompt."""
        tokens, spare_ms = self.budget(decodes, now_ms)
        fitting = self.step_time.tokens_on_curve(spare_ms, 0, decodes.tokens)
        return min(tokens, max(fitting, self._least_tokens(0)))

    def plan(
        self, decodes: Decodes, room: Room, prefills: Sequence[Prefill], now_ms: float
    ) -> list[Chunk]:
        """This step's chunks, most urgent first."""
        tokens, spare_ms = self.budget(decodes, now_ms)
        allowance = Allowance(min(tokens, room.budget_tokens), spare_ms, decodes.tokens)
        space = StepSpace(room, decodes, prefills, self.reservations)
        aged_before_ms = now_ms - TUNING.patience_gaps * self.gap_ms
        ordered = self._in_order(prefills, decodes, now_ms, aged_before_ms)
        must_advance = self._is_overdue(prefills, now_ms) or not self._is_full(decodes)
        return self.cut(ordered, allowance, space, aged_before_ms, must_advance)

    def cut(
        self,
        prompts: Sequence[Prefill],
        allowance: Allowance,
        space: StepSpace,
        aged_before_ms: float = -math.inf,
        must_advance: bool = True,
    ) -> list[Chunk]:
        """Gives each prompt in turn as long a chunk as the time and the cache have left."""
        step_time = self.step_time
        budget_tokens, spare_ms, step_tokens = allowance
        chunks: list[Chunk] = []
        leaders: list[Prefill] = []
        for prompt in leaders_first(prompts, self.span_tokens):
            first = must_advance and not chunks
            tokens = self._tokens_within(prompt, spare_ms, step_tokens, must_advance=first)
            tokens = min(tokens, budget_tokens, prompt.remaining_tokens)
            if tokens <= 0:
                break
            attach_ms = 0.0 if prompt.started else self.attach_token_ms * prompt.computed_tokens
            if attach_ms:
                # That cannot be split, so waiting would not make it fit a step's first prompt.
                left = self._tokens_within(prompt, spare_ms - attach_ms, step_tokens, not chunks)
                if (tokens := min(tokens, left)) <= 0:
                    continue
            if (
                leaders
                and shared_tokens(prompt, leaders, self.span_tokens) > prompt.computed_tokens
            ):
                continue  # In the next step it will find this step's work in the cache.
            if not prompt.started and not space.start(prompt):
                if prompt.due_ms < aged_before_ms and not space.empty:
                    # Smaller prompts would otherwise take each block as it comes free.
                    space.stop_starting()
                continue
            if (tokens := space.take(prompt, tokens)) <= 0:
                continue
            chunk = next_chunk(prompt, tokens, self.reservations.for_prompt(prompt))
            chunks.append(chunk)
            if prompt.prefix_keys:
                leaders.append(prompt)
            budget_tokens -= chunk.tokens
            step_tokens += chunk.tokens
            spare_ms -= attach_ms + step_time.chunk_ms(chunk.start, chunk.tokens)
            spare_ms -= step_time.encoder_token_ms * chunk.encoder_tokens
        return chunks

    def draft_length(
        self, lengths: Iterable[int], decodes: Decodes, backlog: Sequence[Prefill], now_ms: float
    ) -> int:
        """Which of `lengths` to draft for each of the next step's `decodes`."""
        if self._round is not None:
            # Calibration times steps both with and without drafts, to tell their costs apart.
            return max(lengths) if self._round.prompts > 1 else 0
        if self.missing_gap(decodes):
            return 0
        limit_ms = self.budget(decodes, now_ms)[1] + self._beside_prefill_ms(decodes)
        return longest_draft(lengths, self.step_time, decodes, limit_ms, backlog, now_ms)

    def budget(self, decodes: Decodes, now_ms: float) -> tuple[int, float]:
        """The tokens and the time that this step can spend on prefill."""
        if self._round is not None:
            return self._round.chunk_tokens, 1e9
        tokens, gap_ms, decode_ms = self.chunk_size, self.gap_ms, self._decode_ms(decodes)
        limit_ms = step_limit_ms(gap_ms, decode_ms)
        if self.grant is not None and now_ms < self._grant_ends_ms:
            tokens, limit_ms = min(tokens, self.grant.tokens), min(limit_ms, self.grant.step_ms)
        if decodes.requests:
            tokens = self.timer.trusted(tokens)
        else:
            limit_ms = max(idle_step_ms(self.targets, gap_ms), 2 * decode_ms)
        return tokens, limit_ms * headroom(self.timer.error) - self._beside_prefill_ms(decodes)

    def best_effort_limit_ms(self, decodes: Decodes, now_ms: float) -> float:
        """The longest that best-effort work may make a step that has these other `decodes`."""
        limit_ms = best_effort_step_ms(self.targets, self.step_time) * headroom(self.timer.error)
        if not decodes.requests:
            return limit_ms
        return min(limit_ms, self._beside_prefill_ms(decodes) + self.budget(decodes, now_ms)[1])

    def _in_order(
        self, prefills: Sequence[Prefill], decodes: Decodes, now_ms: float, aged_before_ms: float
    ) -> Sequence[Prefill]:
        if len(prefills) < 2:
            return prefills
        ordered = by_urgency(prefills, self.step_time, self._prefill_share(decodes), now_ms)
        self._plans += 1
        oldest = min(prefills, key=lambda prompt: prompt.due_ms)
        its_turn = not oldest.started or self._plans % TUNING.aged_turn_steps == 0
        if oldest.due_ms < aged_before_ms and its_turn:
            ordered.sort(key=lambda prompt: prompt is not oldest)
        return ordered

    def _prefill_share(self, decodes: Decodes) -> float:
        """Deadlines are judged at full steps, which is what a backlog will be granted."""
        full_ms = step_limit_ms(self.gap_ms, self._decode_ms(decodes)) * headroom(self.timer.error)
        beside_ms = self._beside_prefill_ms(decodes)
        return prefill_share(full_ms - beside_ms, beside_ms)

    def _is_overdue(self, prefills: Sequence[Prefill], now_ms: float) -> bool:
        """Whether a prompt has aged, or is that of a stream which was interrupted."""
        aged_before_ms = now_ms - TUNING.patience_gaps * self.gap_ms
        return any(p.generated_tokens or p.due_ms < aged_before_ms for p in prefills)

    def _is_full(self, decodes: Decodes) -> bool:
        """Whether the streams leave no time for the least chunk, where a single one would.

        Prompts then wait for streams to end. Each that started would make every step longer, until
        the margin for error was gone and all the streams were uneven.
        """
        step_time, gap_ms = self.step_time, self.gap_ms
        left_ms = gap_ms * headroom(self.timer.error) - least_prefill_ms(step_time, gap_ms)
        beside_ms = step_time.beside_prefill_ms(decodes.requests, decodes.context_tokens)
        return decodes.requests > 1 and step_time.beside_prefill_ms(1, 0) <= left_ms < beside_ms

    def _decode_ms(self, decodes: Decodes) -> float:
        return self.step_time.decode_step_ms(decodes.requests, decodes.context_tokens)

    def _beside_prefill_ms(self, decodes: Decodes) -> float:
        return self.step_time.beside_prefill_ms(
            decodes.requests, decodes.context_tokens, decodes.draft_tokens
        )

    def _least_tokens(self, start: int) -> int:
        least_ms = least_prefill_ms(self.step_time, self.gap_ms)
        return max(self.step_time.tokens_within(least_ms, start), 1)

    def _tokens_within(
        self, prompt: Prefill, spare_ms: float, step_tokens: int, must_advance: bool
    ) -> int:
        """The longest chunk that fits the time, with the encoder runs that it sets off."""
        step_time, start = self.step_time, prompt.computed_tokens
        least = self._least_tokens(start) if must_advance else 0
        tokens = max(step_time.tokens_on_curve(spare_ms, start, step_tokens), least)
        for item_start, item_tokens in prompt.media:
            before_item = max(item_start - start, 0)
            if tokens <= before_item:
                break
            spare_ms -= step_time.encoder_token_ms * item_tokens
            tokens = step_time.tokens_on_curve(spare_ms, start, step_tokens)
            if before_item == 0:
                # An encoder run cannot be split, so waiting would not make it fit.
                tokens = max(tokens, least)
            elif tokens <= before_item:
                return before_item
        return tokens
