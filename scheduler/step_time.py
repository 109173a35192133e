"""How long a step takes, as a function of what it contains.

Attention costs the same for each pair of tokens, so it is a straight line. The rest of a step is
not: a dense model's time is flat until about 200 tokens and then rises, and a mixture of experts'
rises steeply at first, as more experts are read. So the model is a line plus a bend, which is
given at 1, 2, 4, 8... tokens in the step and is straight in between.

Ranks that step together each run their own attention, and share the experts. So their step takes
the slowest rank's own time, plus the experts' time for the tokens of all.
"""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

Bends = tuple[float, ...]
"""Milliseconds to add to the line. Item k is for a step of 2**k tokens; the last holds beyond."""


class StepShape(NamedTuple):
    """What one step contains."""

    prefill_tokens: int = 0
    decodes: int = 0
    context_tokens: int = 0
    """The sum of the decodes' lengths."""
    pairs: float = 0.0
    """The sum of `attention_pairs` over the chunks."""
    encoder_tokens: int = 0
    draft_tokens: int = 0
    """Speculative tokens that the step verifies, beside one token for each decode."""
    other_tokens: int = 0
    """Where ranks step together, those of all these tokens that are not on the slowest rank. The
    context, the pairs and the encoder's tokens are then that rank's alone."""

    @property
    def tokens(self) -> int:
        return self.prefill_tokens + self.decodes + self.draft_tokens


def attention_pairs(start: int, tokens: int) -> float:
    """The (query, key) pairs of a chunk that begins `start` tokens into its prompt."""
    return tokens * (start + tokens / 2)


@dataclass(frozen=True, slots=True)
class StepTime:
    """A device's cost for a step, and for each thing in it.

    The line is drawn through the steps that are about as long as the gap target. So the line alone
    prices prefill well enough for admission, which plans in full steps, and only a worker filling
    one step needs the bends.
    """

    base_ms: float
    prefill_token_ms: float
    decode_ms: float
    context_token_ms: float
    pair_ms: float
    encoder_token_ms: float = 0.0
    draft_ms: float = 0.0
    """The drafter's time for each token of draft length. It does not depend on the batch."""
    prefill_bends_ms: Bends = ()
    decode_bends_ms: Bends = ()
    """For steps with no prefill, which run other kernels and replay CUDA graphs."""
    own_token_ms: float = 0.0
    """The part of a token's time that its rank spends alone. The rest holds up every rank."""

    @property
    def quiet_ms(self) -> float:
        """A step that decodes one short stream and does nothing else."""
        return self.base_ms + self.decode_ms + _bend_ms(self.decode_bends_ms, 1)

    @property
    def shared_token_ms(self) -> float:
        return self.prefill_token_ms - self.own_token_ms

    def step_ms(self, shape: StepShape) -> float:
        tokens, decodes, context_tokens, _, _, drafts, others = shape
        if not tokens:
            return self.decode_step_ms(decodes, context_tokens, drafts) - self.own_token_ms * others
        return self.line_ms(shape) + _bend_ms(self.prefill_bends_ms, tokens + decodes + drafts)

    def line_ms(self, shape: StepShape) -> float:
        """A step's time without its bend."""
        tokens, decodes, context_tokens, pairs, encoder_tokens, drafts, others = shape
        return (
            self.beside_prefill_ms(decodes, context_tokens, drafts)
            + self.prefill_token_ms * tokens
            + self.pair_ms * pairs
            + self.encoder_token_ms * encoder_tokens
            - self.own_token_ms * others
        )

    def own_ms(self, shape: StepShape) -> float:
        """The time that one rank spends alone on its part of a step."""
        return (
            self.own_token_ms * shape.tokens
            + self.context_token_ms * shape.context_tokens
            + self.pair_ms * shape.pairs
            + self.encoder_token_ms * shape.encoder_tokens
        )

    def together(self, shapes: Sequence[StepShape]) -> StepShape:
        """The step of ranks that have one of these each."""
        slowest, whole = (
            max(shapes, key=self.own_ms),
            StepShape(*map(sum, zip(*shapes, strict=True))),
        )
        return slowest._replace(
            prefill_tokens=whole.prefill_tokens,
            decodes=whole.decodes,
            draft_tokens=whole.draft_tokens,
            other_tokens=whole.tokens - slowest.tokens,
        )

    def together_ms(self, shapes: Sequence[StepShape]) -> float:
        return self.step_ms(self.together(shapes))

    def decode_step_ms(self, decodes: int, context_tokens: int, draft_tokens: int = 0) -> float:
        """A step with no prefill."""
        line_ms = self.beside_prefill_ms(decodes, context_tokens, draft_tokens)
        return line_ms + _bend_ms(self.decode_bends_ms, decodes + draft_tokens)

    def beside_prefill_ms(self, decodes: int, context_tokens: int, draft_tokens: int = 0) -> float:
        """The part of a full step that is not its chunks: the fixed cost, and the decodes."""
        line_ms = self.base_ms + self.decode_ms * decodes + self.context_token_ms * context_tokens
        if draft_tokens:
            line_ms += self.decode_ms * draft_tokens + self.draft_ms * draft_tokens / decodes
        return line_ms

    def stream_ms(self, context_tokens: int) -> float:
        """What one more stream of this length adds to a full step."""
        return self.decode_ms + self.context_token_ms * context_tokens

    def chunk_ms(self, start: int, tokens: int) -> float:
        """What a chunk adds to a full step."""
        return tokens * (self.prefill_token_ms + self.pair_ms * (start + tokens / 2))

    def tokens_within(self, spare_ms: float, start: int = 0) -> int:
        """The longest chunk from `start` whose `chunk_ms` is at most `spare_ms`."""
        return self._solve(spare_ms, self.prefill_token_ms + self.pair_ms * start)

    def tokens_on_curve(self, spare_ms: float, start: int, other_tokens: int) -> int:
        """As `tokens_within`, but the step's bend must fit too. It has `other_tokens` already."""
        tokens, bends = self.tokens_within(spare_ms, start), self.prefill_bends_ms
        if not bends:
            return tokens
        # The answer lies between two knots. The line's answer says which two to try first.
        knot, last = max(other_tokens + tokens, 1).bit_length() - 1, len(bends) - 1
        lowest, highest = max(other_tokens, 1).bit_length() - 1, math.inf
        while True:
            at = 1 << knot
            slope_ms = (bends[knot + 1] - bends[knot]) / at if knot < last else 0.0
            bend_ms = bends[min(knot, last)] + slope_ms * (other_tokens - at)
            token_ms = self.prefill_token_ms + slope_ms + self.pair_ms * start
            tokens = self._solve(spare_ms - bend_ms, token_ms)
            if other_tokens + tokens > 2 * at and knot < highest:
                lowest = knot = knot + 1
            elif other_tokens + tokens < at and knot > lowest:
                highest = knot = knot - 1
            else:
                return min(tokens, 2 * at - other_tokens)

    def unloaded_prefill_ms(self, tokens: int, cached: int = 0) -> float:
        """A prompt alone on the device, in the largest steps that it has run."""
        bends, new = self.prefill_bends_ms, tokens - cached
        if not bends or new <= (largest := 1 << len(bends) - 1):
            return self.base_ms + self.chunk_ms(cached, new) + _bend_ms(bends, new)
        return self.chunk_ms(cached, new) + (self.base_ms + bends[-1]) * new / largest

    def scaled(self, factor: float) -> "StepTime":
        """The same device, this many times slower."""
        *line, prefill_bends, decode_bends, own_ms = astuple(self)
        prefill, decode = (tuple(factor * ms for ms in b) for b in (prefill_bends, decode_bends))
        slower = StepTime(*(factor * ms for ms in line))
        return replace(
            slower, prefill_bends_ms=prefill, decode_bends_ms=decode, own_token_ms=factor * own_ms
        )

    def _solve(self, spare_ms: float, token_ms: float) -> int:
        """The most tokens n for which n * token_ms + pair_ms * n**2 / 2 fits."""
        if spare_ms <= 0:
            return 0
        root = math.sqrt(token_ms**2 + 2 * self.pair_ms * spare_ms)
        return int(2 * spare_ms / max(token_ms + root, 1e-9))


def _bend_ms(bends: Bends, tokens: int) -> float:
    if not bends:
        return 0.0
    knot = tokens.bit_length() - 1
    if knot < 0:
        return bends[0]
    if knot >= len(bends) - 1:
        return bends[-1]
    return bends[knot] + (bends[knot + 1] - bends[knot]) * (tokens / (1 << knot) - 1)
