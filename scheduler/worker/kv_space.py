"""Which prompts a worker's KV cache has room to start, and to continue."""

from collections.abc import Sequence
from typing import NamedTuple

from scheduler.reservation import blocks_for, reserved_tokens
from scheduler.tuning import TUNING
from scheduler.worker.chunks import Decodes, Prefill


class Room(NamedTuple):
    """What the engine has left for prompts in this step."""

    free_blocks: int
    """Unused or evictable, before the decodes take theirs."""
    free_sequences: int
    budget_tokens: int
    """The engine's token budget, less the decodes' tokens."""


class Reservations:
    """Holds the share of possible output that is reserved. It falls while nobody is preempted."""

    def __init__(self, block_size: int) -> None:
        self.block_size = block_size
        self.ratio = TUNING.cautious_reserve_ratio

    def tick(self) -> None:
        if self.ratio > (bold := TUNING.bold_reserve_ratio):
            fall = (TUNING.cautious_reserve_ratio - bold) / TUNING.steps_to_bold
            self.ratio = max(self.ratio - fall, bold)

    def preempted(self) -> None:
        risen = self.ratio + TUNING.reserve_rise_on_preemption
        self.ratio = min(risen, TUNING.cautious_reserve_ratio)

    def for_prompt(self, prompt: Prefill) -> int:
        tokens = reserved_tokens(self.ratio, prompt.max_tokens, prompt.generated_tokens)
        return blocks_for(tokens, self.block_size)

    def for_decodes(self, decodes: Decodes) -> int:
        # One block more for each stream rounds them all up, and any may need a block right now.
        return int(decodes.unwritten_tokens * self.ratio / self.block_size) + decodes.requests

    def to_finish(self, prompt: Prefill) -> int:
        """The blocks that a prompt has yet to take, and then reserve."""
        missing = blocks_for(prompt.tokens, self.block_size) - prompt.held_blocks
        return max(missing, 0) + self.for_prompt(prompt)


class StepSpace:
    """Holds the blocks and sequence slots that are left while one step is planned.

    Every started prompt keeps a claim on all the blocks that it needs to finish. Otherwise
    half-done prompts could fill the cache and wait for each other for ever.
    """

    def __init__(
        self, room: Room, decodes: Decodes, prefills: Sequence[Prefill], reservations: Reservations
    ) -> None:
        claims = [reservations.to_finish(prompt) for prompt in prefills if prompt.started]
        self._reservations = reservations
        self._free_blocks = room.free_blocks - reservations.for_decodes(decodes)
        self._unclaimed_blocks = self._free_blocks - sum(claims)
        self._free_sequences = room.free_sequences
        self.empty = not claims and not decodes.requests

    def start(self, prompt: Prefill) -> bool:
        """Claims all that a prompt needs to finish, if there is that much."""
        needed = self._reservations.to_finish(prompt)
        # On an empty replica the reservation is waived, so any prompt that fits the cache runs.
        waived = self._reservations.for_prompt(prompt) if self.empty else 0
        if self._free_sequences <= 0 or needed - waived > self._unclaimed_blocks:
            return False
        self._unclaimed_blocks -= needed
        self._free_sequences -= 1
        self.empty = False
        return True

    def stop_starting(self) -> None:
        self._free_sequences = 0

    def take(self, prompt: Prefill, tokens: int) -> int:
        """Takes the blocks for as many of a prompt's next `tokens` as there is room for."""
        block_size, start = self._reservations.block_size, prompt.computed_tokens
        tokens = min(tokens, (prompt.held_blocks + max(self._free_blocks, 0)) * block_size - start)
        if tokens > 0:
            self._free_blocks -= max(blocks_for(start + tokens, block_size) - prompt.held_blocks, 0)
        return tokens
