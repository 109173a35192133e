"""A device's true step times. The simulated engine and the judge read them; the policy cannot."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from scheduler.step_time import StepShape, attention_pairs
from scheduler.targets import DeviceSpeed


class StepCurve(DeviceSpeed, Protocol):
    """How long any step takes. A `StepTime` is such a curve, and so is a `TabulatedCurve`."""

    def step_ms(self, shape: StepShape) -> float: ...


@runtime_checkable
class CurveOfRanks(StepCurve, Protocol):
    """Its `step_ms` is for a step in which only one rank has anything to do."""

    def together_ms(self, shapes: Sequence[StepShape]) -> float: ...


@dataclass(frozen=True, slots=True)
class Surface:
    """A function of two numbers, sampled on a grid. It is linear between and beyond the samples."""

    xs: tuple[int, ...]
    ys: tuple[int, ...]
    values: tuple[tuple[float, ...], ...]

    @classmethod
    def of(
        cls, function: Callable[[int, int], float], xs: Sequence[int], ys: Sequence[int]
    ) -> "Surface":
        values = tuple(tuple(round(function(x, y), 4) for y in ys) for x in xs)
        return cls(tuple(xs), tuple(ys), values)

    def at(self, x: float, y: float) -> float:
        xs, ys = self.xs, self.ys
        i, j = bisect_left(xs, x, 1, len(xs) - 1), bisect_left(ys, y, 1, len(ys) - 1)
        lower, upper = self.values[i - 1], self.values[i]
        along = (y - ys[j - 1]) / (ys[j] - ys[j - 1])
        below = lower[j - 1] + along * (lower[j] - lower[j - 1])
        above = upper[j - 1] + along * (upper[j] - upper[j - 1])
        return below + (x - xs[i - 1]) / (xs[i] - xs[i - 1]) * (above - below)


@dataclass(frozen=True, slots=True)
class TabulatedCurve:
    """Step times in milliseconds, interpolated from samples of a real device's.

    A step with prefill costs its tokens, plus the attention of its chunks to what precedes them,
    plus the attention of its decodes. Encoder tokens cost as much as prefill tokens.
    """

    decode: Surface
    """A step with no prefill, by its decodes and their mean context."""
    tokens: Surface
    """A step with one chunk at the start of its prompt, by prefill tokens and short decodes."""
    prefix: Surface
    """What is added by the prefill tokens, and by how far into its prompt the chunk starts.

    Several chunks attend to less than one chunk of their total size would. That counts as a start
    below 0, down to -1 for chunks so small that they attend to nothing.
    """
    context: Surface
    """What is added by the decodes and their mean context, in a step with prefill."""
    chunk_size: int
    """The chunks in which an idle device takes a long prompt."""

    def step_ms(self, shape: StepShape) -> float:
        tokens, decodes, context_tokens, pairs, encoder_tokens, _, _ = shape
        if not tokens:
            return self.decode.at(decodes, context_tokens / decodes if decodes else 0)
        start = pairs / tokens - tokens / 2
        step_ms = self.tokens.at(tokens + encoder_tokens, decodes)
        step_ms += self.prefix.at(tokens, start if start >= 0 else 2 * start / tokens)
        if decodes:
            step_ms += self.context.at(decodes, context_tokens / decodes)
        return step_ms

    @property
    def quiet_ms(self) -> float:
        return self.decode.at(1, 1)

    def unloaded_prefill_ms(self, tokens: int, cached: int = 0) -> float:
        return _in_chunks_ms(self, self.chunk_size, tokens, cached)


@dataclass(frozen=True, slots=True)
class LockstepCurve:
    """Ranks that step together: the slowest one's own time, plus the experts' for all tokens."""

    own: TabulatedCurve
    experts: Surface
    """By the tokens of the whole step, with their exchange. It begins at one token for each rank,
    and does not vary with its `ys`."""

    def together_ms(self, shapes: Sequence[StepShape]) -> float:
        own_ms = max([self.own.step_ms(shape) for shape in shapes])
        # A rank with no request still runs one token, so that the others have its experts.
        tokens = sum([shape.tokens - 1 for shape in shapes]) + self.experts.xs[0]
        return own_ms + self.experts.at(tokens, 0)

    def step_ms(self, shape: StepShape) -> float:
        return self.together_ms([shape])

    @property
    def quiet_ms(self) -> float:
        return self.step_ms(StepShape(0, 1, 1))

    def unloaded_prefill_ms(self, tokens: int, cached: int = 0) -> float:
        return _in_chunks_ms(self, self.own.chunk_size, tokens, cached)


def _in_chunks_ms(curve: StepCurve, chunk_size: int, tokens: int, cached: int) -> float:
    total_ms = 0.0
    for start in range(cached, tokens, chunk_size):
        chunk = min(chunk_size, tokens - start)
        total_ms += curve.step_ms(StepShape(chunk, pairs=attention_pairs(start, chunk)))
    return total_ms
