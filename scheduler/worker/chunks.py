"""Rules 2 to 5: how a prompt is cut, and what each piece takes from the KV cache."""

import enum
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from scheduler.step_time import StepShape, attention_pairs

# Clients often send no max_tokens, which then stands at the whole context window.
MAX_RESERVED_TOKENS = 4096


@dataclass(slots=True)
class Prefill:
    """A request on a worker that is not decoding: waiting, half done or preempted."""

    id: str
    tokens: int
    """All that must be in the cache before the next token: the prompt, and any output so far."""
    computed_tokens: int
    """Already computed, or found in the prefix cache. Less than `tokens`."""
    max_tokens: int
    due_ms: float
    """When its first token is due, on the worker's clock."""
    held_blocks: int = 0
    """Blocks that cost it nothing: its own, or those it would share with running requests."""
    started: bool = False
    generated_tokens: int = 0
    priority: int = 0
    media: Sequence[tuple[int, int]] = ()
    """(start, tokens) of each item that is not encoded yet, in prompt order."""

    @property
    def remaining_tokens(self) -> int:
        return self.tokens - self.computed_tokens


class Decodes(NamedTuple):
    """The requests that take one token in this step, as totals."""

    requests: int = 0
    context_tokens: int = 0
    unwritten_tokens: int = 0
    """The sum of `unwritten_tokens` over them."""


class ChunkKind(enum.Enum):
    FIRST = "first"
    EXTEND = "extend"
    LAST = "last"


class Chunk(NamedTuple):
    id: str
    kind: ChunkKind
    start: int
    tokens: int
    reserved_blocks: int = 0
    encoder_tokens: int = 0


def blocks_for(tokens: float, block_size: int) -> int:
    return math.ceil(tokens / block_size)


def unwritten_tokens(max_tokens: int, generated_tokens: int) -> int:
    """The output that a request may still write, as far as reservations look."""
    return max(min(max_tokens, MAX_RESERVED_TOKENS) - generated_tokens, 0)


def next_chunk(prompt: Prefill, budget_tokens: int, reserved_blocks: int) -> Chunk:
    """The next piece of a prompt. Only the last piece reserves room to decode."""
    start, tokens = prompt.computed_tokens, min(prompt.remaining_tokens, budget_tokens)
    encoder_tokens = sum(size for at, size in prompt.media if at < start + tokens)
    if tokens == prompt.remaining_tokens:
        return Chunk(prompt.id, ChunkKind.LAST, start, tokens, reserved_blocks, encoder_tokens)
    kind = ChunkKind.EXTEND if prompt.started else ChunkKind.FIRST
    return Chunk(prompt.id, kind, start, tokens, 0, encoder_tokens)


def step_shape(decodes: Decodes, chunks: Iterable[Chunk] = ()) -> StepShape:
    tokens, pairs, encoder_tokens = 0, 0.0, 0
    for chunk in chunks:
        tokens += chunk.tokens
        pairs += attention_pairs(chunk.start, chunk.tokens)
        encoder_tokens += chunk.encoder_tokens
    return StepShape(tokens, decodes.requests, decodes.context_tokens, pairs, encoder_tokens)


class Reservations:
    """How many blocks to keep free for output. Bolder with each step that preempts nobody."""

    CAUTIOUS = 0.7
    BOLD = 0.098
    STEPS_TO_BOLD = 600
    RISE_ON_PREEMPTION = 0.1

    def __init__(self, block_size: int) -> None:
        self.block_size = block_size
        self.ratio = self.CAUTIOUS

    def tick(self) -> None:
        if self.ratio > self.BOLD:
            fall = (self.CAUTIOUS - self.BOLD) / self.STEPS_TO_BOLD
            self.ratio = max(self.ratio - fall, self.BOLD)

    def preempted(self) -> None:
        self.ratio = min(self.ratio + self.RISE_ON_PREEMPTION, self.CAUTIOUS)

    def for_prompt(self, prompt: Prefill) -> int:
        unwritten = unwritten_tokens(prompt.max_tokens, prompt.generated_tokens)
        return blocks_for(unwritten * self.ratio, self.block_size)

    def for_decodes(self, decodes: Decodes) -> int:
        # A block each on top: it rounds every request up, and any of them may need one now.
        return int(decodes.unwritten_tokens * self.ratio / self.block_size) + decodes.requests

    def to_finish(self, prompt: Prefill) -> int:
        """The blocks that a prompt has yet to take, and then reserve."""
        missing = blocks_for(prompt.tokens, self.block_size) - prompt.held_blocks
        return max(missing, 0) + self.for_prompt(prompt)
