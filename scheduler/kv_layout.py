"""What a request costs in KV blocks, on a model whose layers do not all keep every token.

vLLM sorts a model's layers into groups that take blocks from one pool. A full-attention group keeps
every token. A sliding-window group releases the blocks behind its window, and a Mamba group acts
like a window of one token, since a block holds its state after that block's last token.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass

# Longer than any model's context. It stands for "no limit" in token and block counts.
UNLIMITED = 2**31


@dataclass(frozen=True, slots=True)
class KVGroups:
    """`count` groups of layers that take and release blocks alike."""

    count: int
    block_size: int
    kept_tokens: int = UNLIMITED
    """How many of a request's latest tokens each group still needs."""
    most_blocks: int = UNLIMITED
    """The most that a request needs in each group, with the chunks that it has in flight."""
    draft_blocks: int = 0
    """Further blocks in each group, in which Mamba layers keep a state for each draft token."""
    ahead_tokens: int = 0
    """The slots past a chunk's end that attention layers take for a drafter to write in."""

    def blocks(self, start: int, end: int) -> int:
        """The most that a request needs at once, while it goes from `start` tokens to `end`."""
        released = max(start - self.kept_tokens, 0) // self.block_size
        spanned = -(-end // self.block_size) - released
        return self.count * (min(spanned, self.most_blocks) + self.draft_blocks)

    def growth(self, length: int, tokens: float) -> int:
        """How many more blocks a stream of this length holds, at most, after `tokens` more."""
        size = self.block_size
        begun = math.ceil((length + tokens) / size) + length // -size
        # A full window moves on by taking a block at its head before it releases one at its tail,
        # and the step in flight can delay that release by one block more.
        to_fill_window = math.ceil(max(self.kept_tokens - length, 0) / size)
        return self.count * min(begun, to_fill_window + 2)


@dataclass(frozen=True, slots=True)
class KVLayout:
    """A replica's KV cache. A plain one, with one full-attention group and no drafts, needs no
    description: there `None` stands in its place, and a request costs its tokens' blocks."""

    groups: tuple[KVGroups, ...]
    step_tokens: int = 1
    """The KV slots that one step may take for a stream: its token, its drafts, and the slots that
    the drafter writes ahead of them."""
    chunk_alignment: int = 0
    """Mamba layers save their state only where a chunk ends. So that a later prompt can resume from
    that state, vLLM ends chunks at multiples of this. It is 0 where chunks may end anywhere."""
    whole_last_chunk: bool = False
    """The kernel can save a state within a last chunk that starts a block, so that is not cut."""
    spare_blocks: int = 0
    """The part of a long prompt's blocks that holds Mamba states for steps still in flight. Alone
    in a full cache, the prompt does without them by waiting for those steps."""

    @property
    def has_checkpoints(self) -> bool:
        """Whether a cached prompt can be resumed only at the few lengths that were saved."""
        return any(group.kept_tokens < UNLIMITED for group in self.groups)

    def blocks(self, start: int, end: int) -> int:
        """The most that a request needs at once, while it goes from `start` tokens to `end`."""
        return sum([group.blocks(start, end) for group in self.groups])

    def chunk_blocks(self, start: int, end: int, prompt_tokens: int) -> int:
        """As `blocks`, with the drafter's slots. Those past the prompt count as `growth`."""
        return sum(
            [
                group.blocks(start, min(end + group.ahead_tokens, prompt_tokens))
                for group in self.groups
            ]
        )

    def growth(self, length: int, output_tokens: float) -> int:
        """The further blocks that a stream needs to write this much, and to take one more step."""
        tokens = output_tokens + self.step_tokens
        return sum([group.growth(length, tokens) for group in self.groups])

    def blocks_to_place(
        self, prompt_tokens: int, cached_tokens: int, in_use_tokens: int, output_tokens: float
    ) -> int:
        """What a new request will claim, if other requests hold `in_use_tokens` of its prefix."""
        shared = sum(
            group.count * (in_use_tokens // group.block_size)
            for group in self.groups
            if group.kept_tokens == UNLIMITED
        )
        prefill = self.blocks(cached_tokens, prompt_tokens) - shared
        return prefill + self.growth(prompt_tokens, output_tokens)

    def longest_request(self, total_blocks: int) -> int:
        """The most tokens that one request can have in a pool of this size."""
        room = total_blocks + self.spare_blocks
        return bisect_right(range(1, UNLIMITED), room, key=lambda end: self.blocks(0, end))

    def aligned_chunk(self, start: int, most_tokens: int, prompt_tokens: int) -> int:
        """The chunk to plan from `start`: at most `most_tokens`, and one that vLLM will not cut.

        The time that a cut would waste is then left for other prompts.
        """
        block, remaining = self.chunk_alignment, prompt_tokens - start
        if not block or (self.whole_last_chunk and most_tokens >= remaining and not start % block):
            return most_tokens
        to_stop = min(block - start % block, remaining)
        if most_tokens < to_stop:
            # Equal chunks reach the stop in as few steps as full ones and a scrap would. They keep
            # gaps shorter, and a scrap would leave most of a GPU idle for its step.
            return math.ceil(to_stop / math.ceil(to_stop / most_tokens))
        if start % block or remaining <= block:
            return to_stop
        return min(most_tokens, remaining - 1) // block * block
