"""A device's true step times. The simulated engine and the judge read them; the policy cannot."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from scheduler.step_time import StepShape, attention_pairs
from scheduler.targets import DeviceSpeed


class StepCurve(DeviceSpeed, Protocol):
    """How long any step takes. A `StepTime` is such a curve, and so is a `TabulatedCurve`."""

    def step_ms(self, shape: StepShape) -> float: ...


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
        tokens, decodes, context_tokens, pairs, encoder_tokens, _ = shape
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
        total_ms = 0.0
        for start in range(cached, tokens, self.chunk_size):
            chunk = min(self.chunk_size, tokens - start)
            total_ms += self.step_ms(StepShape(chunk, pairs=attention_pairs(start, chunk)))
        return total_ms
