"""Each worker learns its own step time: roughly at start-up, then from the steps it runs."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import astuple
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scheduler.step_time import StepShape, StepTime

Floats = NDArray[np.float64]

# Devices differ a hundredfold in speed but only a few times in these proportions to the cost of a
# prefill token. They stand in for any term that the steps seen so far say nothing about.
TYPICAL = StepTime(
    base_ms=0.0,
    prefill_token_ms=1.0,
    decode_ms=1.0,
    context_token_ms=1 / 400,
    pair_ms=1 / 8000,
    encoder_token_ms=1.0,
)
FIRST_GUESS = StepTime(10.0, 0.05, 0.05, 0.05 / 400, 0.05 / 8000, 0.05)

WINDOW_STEPS = 96
HALF_LIFE_STEPS = 48
REFIT_STEPS = 128
REFIT_MS = 4000.0
# A step this much slower or faster than predicted suggests that the model is out of date.
SURPRISE = 0.15
PRIOR_WEIGHT = 0.002
ERROR_MEMORY_STEPS = 400

# A short answer is spoilt by a single long gap, so overruns must be about one step in 5,000.
MARGIN_ERRORS = 3.6
MAX_MARGIN = 0.3

CALIBRATION_MS = 2500.0


def headroom(step_error: float) -> float:
    """The share of a time limit that can be planned, given how far off predictions are."""
    return 1 / (1 + min(MARGIN_ERRORS * step_error, MAX_MARGIN))


class Round(NamedTuple):
    """Requests to run together, to their end. No two prompts may share a prefix."""

    prompts: int
    prompt_tokens: int
    output_tokens: int


class StepTimer:
    """Fits a `StepTime` to recent steps."""

    def __init__(self) -> None:
        self.step_time = FIRST_GUESS
        self.error = 0.04
        self.calibrating = False
        # Apart, so that an hour of decoding does not erase what prefill costs.
        self._decode_steps: deque[tuple[float, ...]] = deque(maxlen=WINDOW_STEPS)
        self._prefill_steps: deque[tuple[float, ...]] = deque(maxlen=WINDOW_STEPS)
        self._encoder_steps: deque[tuple[float, ...]] = deque(maxlen=WINDOW_STEPS)
        self._steps = 0
        self._total_ms = 0.0
        self._staleness = 0.0

    def observe(self, shape: StepShape, elapsed_ms: float) -> None:
        if not 0 < elapsed_ms < math.inf:
            return
        if shape.encoder_tokens:
            window = self._encoder_steps
        else:
            window = self._prefill_steps if shape.prefill_tokens else self._decode_steps
        window.append((1.0, *shape, elapsed_ms))
        self._steps += 1
        self._total_ms += elapsed_ms

        miss = abs(elapsed_ms / self.step_time.step_ms(shape) - 1)
        if not self.calibrating:
            # Clipped, so that one stall does not shrink the next thousand chunks.
            clipped = min(miss, 4 * self.error + 0.01)
            memory = min(self._steps + 8, ERROR_MEMORY_STEPS)
            self.error = math.sqrt(self.error**2 + (clipped**2 - self.error**2) / memory)

        self._staleness += 1 / REFIT_STEPS + elapsed_ms / REFIT_MS
        if miss > SURPRISE:
            self._staleness += elapsed_ms / 200 + 1 / 16
        if self._staleness >= 1 or len(window) <= 8:
            self._staleness = 0.0
            windows = self._decode_steps, self._prefill_steps, self._encoder_steps
            self.step_time = _fit([np.array(steps) for steps in windows if steps])

    def calibration(self, longest_prompt: int, max_sequences: int) -> Iterator[Round]:
        """Rounds of synthetic requests. Run and `observe` each before asking for the next.

        Prompts grow for as long as time allows, so a GPU is measured on long ones and a CPU is
        done in a few seconds.
        """
        self.calibrating = True
        yield Round(1, 8, 2)
        # Those steps paid for lazy initialisation.
        self._decode_steps.clear()
        self._prefill_steps.clear()
        self._total_ms = 0.0
        yield Round(1, 8, 4)
        yield Round(min(8, max_sequences), 4, 3)
        tokens = 64
        while tokens <= longest_prompt:
            yield Round(1, tokens, 2)
            tokens *= 4
            if self._total_ms + self.step_time.unloaded_prefill_ms(tokens) > CALIBRATION_MS:
                break
        self.calibrating = False


def _fit(windows: list[Floats]) -> StepTime:
    """Least squares on relative error, favouring recent steps and discounting outliers."""
    steps = np.concatenate(windows)
    recency = np.concatenate([0.5 ** (np.arange(len(w))[::-1] / HALF_LIFE_STEPS) for w in windows])
    # Divided by its own time, each step is predicted perfectly when its row sums to one.
    rows = steps[:, :-1] / steps[:, -1:]

    # First two numbers only: the cost of a step, and the cost of work in typical proportions.
    shapes = np.array([[1.0, 0, 0, 0, 0, 0], astuple(TYPICAL)]).T
    guess = np.array([FIRST_GUESS.base_ms, FIRST_GUESS.prefill_token_ms])
    guess /= np.median(rows @ shapes @ guess)
    rough = shapes @ _robust_solve(rows @ shapes, recency, guess, PRIOR_WEIGHT / 1000)
    return StepTime(*_robust_solve(rows, recency, rough, PRIOR_WEIGHT).tolist())


def _robust_solve(rows: Floats, recency: Floats, prior: Floats, prior_weight: float) -> Floats:
    """Positive coefficients that bring each row's sum near one, and stay near `prior` if free."""
    rows = rows * prior
    pull = prior_weight * np.eye(len(prior))
    weights = recency
    for _ in range(3):
        weighted = rows.T * weights
        factors = _solve_above(weighted @ rows + pull, weighted.sum(axis=1) + prior_weight, 0.02)
        weights = recency / (1 + ((rows @ factors - 1) / SURPRISE) ** 2) ** 2
    return prior * factors


def _solve_above(matrix: Floats, target: Floats, floor: float) -> Floats:
    """Solves the normal equations, pinning to `floor` each unknown that would fall below it."""
    solution = np.linalg.solve(matrix, target)
    while solution.min() < floor * 0.999:
        lowest = solution.argmin()
        matrix[lowest], target[lowest] = np.eye(len(target))[lowest], floor
        solution = np.linalg.solve(matrix, target)
    return solution.astype(np.float64)
