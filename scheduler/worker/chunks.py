"""The parts of a step: the decodes, and the chunks that prompts are cut into."""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from scheduler.step_time import StepShape, attention_pairs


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
    prefix_keys: Sequence[int] = ()
    adapter: int = 0

    @property
    def remaining_tokens(self) -> int:
        return self.tokens - self.computed_tokens


class Decodes(NamedTuple):
    """The requests that take one token in this step, as totals."""

    requests: int = 0
    context_tokens: int = 0
    unwritten_tokens: int = 0
    """The output that they may still write, as `scheduler.reservation` counts it."""
    draft_tokens: int = 0
    """The speculative tokens that this step verifies for them."""
    streams: Sequence[tuple[int, int]] = ()
    """(length, unwritten tokens) of each one. Only a cache with a `KVLayout` needs these."""

    @property
    def tokens(self) -> int:
        return self.requests + self.draft_tokens

    def plus(self, others: "Decodes") -> "Decodes":
        return Decodes(
            self.requests + others.requests,
            self.context_tokens + others.context_tokens,
            self.unwritten_tokens + others.unwritten_tokens,
            self.draft_tokens + others.draft_tokens,
            [*self.streams, *others.streams],
        )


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
    return StepShape(
        tokens,
        decodes.requests,
        decodes.context_tokens,
        pairs,
        encoder_tokens,
        decodes.draft_tokens,
    )
