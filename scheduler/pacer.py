"""Rules 6 to 8: what a worker puts in each step."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from scheduler.chunks import Chunk, Decodes, Prefill, Reservations, blocks_for, next_chunk
from scheduler.learning import Round, StepTimer, headroom
from scheduler.messages import Grant, Targets
from scheduler.step_time import StepShape, StepTime

# However little time the decodes leave, the most urgent prompt gets this much.
MIN_CHUNK_TOKENS = 16
# A prompt this many gaps past its deadline goes ahead of everything, whatever its priority.
PATIENCE_GAPS = 200


class Room(NamedTuple):
    """What the engine has left for prompts in this step."""

    free_blocks: int
    """Unused or evictable, before the decodes take theirs."""
    free_sequences: int
    budget_tokens: int
    """The engine's token budget, less the decodes' tokens."""


def idle_step_ms(targets: Targets, gap_ms: float) -> float:
    """The longest step when nobody is decoding. It is what a new short prompt may wait for."""
    return max(targets.ttft_ms / 2, 2 * gap_ms)


class Pacer:
    """One worker's policy. Call `tick` and `observe` for every step, `plan` when prompts wait."""

    def __init__(self, targets: Targets, chunk_size: int, block_size: int) -> None:
        self.targets = targets
        self.chunk_size = chunk_size
        self.block_size = block_size
        self.timer = StepTimer()
        self.reservations = Reservations(block_size)
        self.grant: Grant | None = None
        self._grant_ends_ms = -math.inf

    @property
    def step_time(self) -> StepTime:
        return self.timer.step_time

    @property
    def gap_ms(self) -> float:
        return self.targets.gap_for(self.timer.step_time)

    def accept(self, grant: Grant, now_ms: float) -> None:
        """Adopts a grant, unless a later one has overtaken it."""
        held = self.grant
        if held is None or (grant.epoch, grant.sequence) > (held.epoch, held.sequence):
            self.grant, self.targets = grant, grant.targets
            self._grant_ends_ms = now_ms + grant.lifetime_ms

    def calibration(self, longest_prompt: int, max_sequences: int) -> Iterator[Round]:
        """Requests to run at start-up, through `plan` and `observe` like any others."""
        return self.timer.calibration(longest_prompt, max_sequences)

    def observe(self, shape: StepShape, elapsed_ms: float) -> None:
        self.timer.observe(shape, elapsed_ms)

    def tick(self) -> None:
        self.reservations.tick()

    def preempted(self) -> None:
        self.reservations.preempted()

    def reserved_blocks(self, decodes: Decodes) -> int:
        return self.reservations.for_decodes(decodes)

    def due_ms(self, prompt_tokens: int, now_ms: float) -> float:
        """The deadline of a request that comes without a placement."""
        return now_ms + self.targets.first_token_ms(self.step_time, prompt_tokens)

    def missing_gap(self, decodes: Decodes) -> bool:
        """Whether the decodes alone take longer than the gap target."""
        decode_ms = self.step_time.decode_step_ms(decodes.requests, decodes.context_tokens)
        return decodes.requests > 0 and decode_ms > self.gap_ms

    def granted_tokens(self, decodes: Decodes, now_ms: float) -> int:
        """What the grant comes to for this batch, at the start of a prompt."""
        tokens, spare_ms = self._budget(decodes, now_ms)
        return min(tokens, max(self.step_time.tokens_within(spare_ms), MIN_CHUNK_TOKENS))

    def plan(
        self, decodes: Decodes, room: Room, prefills: Sequence[Prefill], now_ms: float
    ) -> list[Chunk]:
        """This step's chunks, most urgent first."""
        step_time, reservations = self.step_time, self.reservations
        budget_tokens, spare_ms = self._budget(decodes, now_ms)
        budget_tokens = min(budget_tokens, room.budget_tokens)
        free_blocks = room.free_blocks - reservations.for_decodes(decodes)
        free_sequences = room.free_sequences
        started = [prompt for prompt in prefills if prompt.started]
        unclaimed_blocks = free_blocks - sum(map(reservations.to_finish, started))
        alone = not started and not decodes.requests

        chunks: list[Chunk] = []
        for prompt in self._by_urgency(prefills, now_ms):
            tokens = self._tokens_within(prompt, spare_ms, must_advance=not chunks)
            tokens = min(tokens, budget_tokens)
            if tokens <= 0:
                break
            if prompt.started:
                room_tokens = (prompt.held_blocks + max(free_blocks, 0)) * self.block_size
                tokens = min(tokens, room_tokens - prompt.computed_tokens)
                if tokens <= 0:
                    continue
            else:
                needed = reservations.to_finish(prompt)
                # A reservation is a guess, and no reason to leave the device idle.
                excused = reservations.for_prompt(prompt) if alone and not chunks else 0
                if free_sequences <= 0 or needed - excused > unclaimed_blocks:
                    if now_ms > prompt.due_ms and not (alone and not chunks):
                        # Smaller prompts would otherwise take each block as it comes free.
                        free_sequences = 0
                    continue
                unclaimed_blocks -= needed
                free_sequences -= 1

            chunk = next_chunk(prompt, tokens, reservations.for_prompt(prompt))
            chunks.append(chunk)
            budget_tokens -= chunk.tokens
            spare_ms -= step_time.chunk_ms(chunk.start, chunk.tokens)
            spare_ms -= step_time.encoder_token_ms * chunk.encoder_tokens
            taken = blocks_for(chunk.start + chunk.tokens, self.block_size) - prompt.held_blocks
            free_blocks -= max(taken, 0)
        return chunks

    def _budget(self, decodes: Decodes, now_ms: float) -> tuple[int, float]:
        """The tokens and the time that this step can spend on prefill."""
        if self.timer.calibrating:
            return self.chunk_size, 1e9
        gap_ms = self.gap_ms
        tokens, limit_ms = self.chunk_size, gap_ms
        if self.grant is not None and now_ms < self._grant_ends_ms:
            tokens, limit_ms = min(tokens, self.grant.tokens), min(gap_ms, self.grant.step_ms)
        if not decodes.requests:
            limit_ms = idle_step_ms(self.targets, gap_ms)
        decode_ms = self.step_time.decode_step_ms(decodes.requests, decodes.context_tokens)
        if decode_ms > gap_ms and decodes.requests:
            # The target is lost already. Starving the prompts would not bring it back.
            return tokens, decode_ms / 2
        return tokens, limit_ms * headroom(self.timer.error) - decode_ms

    def _by_urgency(self, prefills: Sequence[Prefill], now_ms: float) -> Sequence[Prefill]:
        if len(prefills) < 2:
            return prefills
        step_time, patience_ms = self.step_time, PATIENCE_GAPS * self.gap_ms

        def urgency(prompt: Prefill) -> tuple[float, bool, float]:
            if now_ms > prompt.due_ms + patience_ms:
                return -math.inf, False, prompt.due_ms
            work_ms = step_time.chunk_ms(prompt.computed_tokens, prompt.remaining_tokens)
            return prompt.priority, now_ms + work_ms > prompt.due_ms, prompt.due_ms

        return sorted(prefills, key=urgency)

    def _tokens_within(self, prompt: Prefill, spare_ms: float, must_advance: bool) -> int:
        """The longest chunk that fits the time, with the encoder runs that it sets off."""
        step_time, start = self.step_time, prompt.computed_tokens
        least = MIN_CHUNK_TOKENS if must_advance else 0
        tokens = max(step_time.tokens_within(spare_ms, start), least)
        for item_start, item_tokens in prompt.media:
            before_item = max(item_start - start, 0)
            if tokens <= before_item:
                break
            spare_ms -= step_time.encoder_token_ms * item_tokens
            tokens = step_time.tokens_within(spare_ms, start)
            if before_item == 0:
                # An encoder run cannot be split, so waiting would not make it fit.
                tokens = max(tokens, least)
            elif tokens <= before_item:
                return before_item
        return tokens
