"""Which prompts a worker's KV cache has room to start, and to continue."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from scheduler.kv_layout import KVLayout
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
    adapters: frozenset[int] = frozenset()
    """The LoRA adapters of the requests that have started."""
    adapter_slots: int = 0
    unsaved_blocks: int = 0
    """The free blocks that have yet to be copied to the host cache. No prompt starts on them."""


class Reservations:
    """Holds the share of possible output that is reserved. It falls while nobody is preempted."""

    def __init__(self, block_size: int, layout: KVLayout | None = None) -> None:
        self.block_size = block_size
        self.layout = layout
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
        if self.layout:
            return self.layout.growth(prompt.tokens, tokens)
        return blocks_for(tokens, self.block_size)

    def not_essential(self, prompt: Prefill) -> int:
        """The part of a prompt's claim that it can finish without."""
        return self.for_prompt(prompt) + (self.layout.spare_blocks if self.layout else 0)

    def for_decodes(self, decodes: Decodes) -> int:
        if self.layout:
            growth, ratio = self.layout.growth, self.ratio
            return sum([growth(length, unwritten * ratio) for length, unwritten in decodes.streams])
        # One block more for each stream rounds them all up, and any may need a block right now.
        return int(decodes.unwritten_tokens * self.ratio / self.block_size) + decodes.requests

    def held_at(self, length: int) -> int:
        """The blocks that a stream of this length holds."""
        if self.layout:
            return self.layout.blocks(length, length)
        return blocks_for(length, self.block_size)

    def to_finish(self, prompt: Prefill) -> int:
        """The blocks that a prompt has yet to take, and then reserve."""
        return self.to_reach(prompt, prompt.tokens) + self.for_prompt(prompt)

    def to_reach(self, prompt: Prefill, end: int) -> int:
        """The blocks that a prompt has yet to take, to be computed as far as `end`."""
        if self.layout:
            blocks = self.layout.chunk_blocks(prompt.computed_tokens, end, prompt.tokens)
        else:
            blocks = blocks_for(end, self.block_size)
        return max(blocks - prompt.held_blocks, 0)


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
        self._unclaimed_blocks = self._free_blocks - sum(claims) - room.unsaved_blocks
        self._free_sequences = room.free_sequences
        self._adapters, self._adapter_slots = room.adapters, room.adapter_slots
        self.empty = not claims and not decodes.requests

    def start(self, prompt: Prefill) -> bool:
        """Claims all that a prompt needs to finish, if there is that much."""
        needed = self._reservations.to_finish(prompt)
        # On an empty replica the reservation is waived, so any prompt that fits the cache runs.
        waived = self._reservations.not_essential(prompt) if self.empty else 0
        if self._free_sequences <= 0 or needed - waived > self._unclaimed_blocks:
            return False
        if prompt.adapter and prompt.adapter not in self._adapters:
            if len(self._adapters) >= self._adapter_slots:
                return False
            self._adapters |= {prompt.adapter}
        self._unclaimed_blocks -= needed
        self._free_sequences -= 1
        self.empty = False
        return True

    def keep_free(self, blocks: int) -> None:
        """No prompt starts unless it leaves this many blocks, or has the replica to itself."""
        if not self.empty:
            self._unclaimed_blocks -= blocks

    def stop_starting(self) -> None:
        self._free_sequences = 0

    def take(self, prompt: Prefill, tokens: int) -> int:
        """Takes the blocks for as many of a prompt's next `tokens` as the cache can take."""
        start, free_blocks = prompt.computed_tokens, max(self._free_blocks, 0)

        def needed(tokens: int) -> int:
            return self._reservations.to_reach(prompt, start + tokens)

        if needed(tokens) > free_blocks:
            tokens = bisect_right(range(1, tokens), free_blocks, key=needed)
        if tokens <= 0:
            return 0
        if layout := self._reservations.layout:
            tokens = layout.aligned_chunk(start, tokens, prompt.tokens)
        self._free_blocks -= needed(tokens)
        return tokens
