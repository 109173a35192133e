"""How long a step takes, as a linear function of what it contains."""

import math
from dataclasses import dataclass
from typing import NamedTuple


class StepShape(NamedTuple):
    """What one step contains, in the order of `StepTime`'s coefficients."""

    prefill_tokens: int = 0
    decodes: int = 0
    context_tokens: int = 0
    """The sum of the decodes' lengths."""
    pairs: float = 0.0
    """The sum of `attention_pairs` over the chunks."""
    encoder_tokens: int = 0
    draft_tokens: int = 0
    """Speculative tokens that the step verifies, beside one token for each decode."""


def attention_pairs(start: int, tokens: int) -> float:
    """The (query, key) pairs of a chunk that begins `start` tokens into its prompt."""
    return tokens * (start + tokens / 2)


@dataclass(frozen=True, slots=True)
class StepTime:
    """A device's cost for a step, and for each thing in it."""

    base_ms: float
    prefill_token_ms: float
    decode_ms: float
    context_token_ms: float
    pair_ms: float
    encoder_token_ms: float = 0.0

    @property
    def quiet_ms(self) -> float:
        """A step that decodes one short stream and does nothing else."""
        return self.base_ms + self.decode_ms

    def step_ms(self, shape: StepShape) -> float:
        prefill_tokens, decodes, context_tokens, pairs, encoder_tokens, _ = shape
        return (
            self.base_ms
            + self.prefill_token_ms * prefill_tokens
            + self.decode_ms * decodes
            + self.context_token_ms * context_tokens
            + self.pair_ms * pairs
            + self.encoder_token_ms * encoder_tokens
        )

    def decode_step_ms(self, decodes: int, context_tokens: int, draft_tokens: int = 0) -> float:
        """A step with no prefill."""
        return (
            self.base_ms
            + self.decode_ms * (decodes + draft_tokens)
            + self.context_token_ms * context_tokens
        )

    def stream_ms(self, context_tokens: int) -> float:
        """What one more stream of this length adds to every step."""
        return self.decode_ms + self.context_token_ms * context_tokens

    def chunk_ms(self, start: int, tokens: int) -> float:
        """What a chunk adds to its step."""
        return tokens * (self.prefill_token_ms + self.pair_ms * (start + tokens / 2))

    def tokens_within(self, spare_ms: float, start: int = 0) -> int:
        """The longest chunk from `start` that adds at most `spare_ms`: `chunk_ms` inverted."""
        if spare_ms <= 0:
            return 0
        linear = self.prefill_token_ms + self.pair_ms * start
        return int(2 * spare_ms / (linear + math.sqrt(linear**2 + 2 * self.pair_ms * spare_ms)))

    def unloaded_prefill_ms(self, tokens: int) -> float:
        """A whole uncached prompt, alone on the device."""
        return self.base_ms + self.chunk_ms(0, tokens)
