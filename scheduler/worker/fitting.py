"""Each worker learns its own step time: roughly at start-up, then from the steps it runs."""

import math
from collections.abc import Iterator
from dataclasses import astuple
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scheduler.step_time import StepShape, StepTime
from scheduler.tuning import TUNING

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

KINDS_OF_STEP = 64
STEPS_PER_KIND = 16
# An old step still counts for this much, since it may be the only one of its kind.
LEAST_WEIGHT = 0.02
ROUGH_FIT_STEPS = 32
PRIOR_WEIGHT = 0.002


class Round(NamedTuple):
    """Requests to run together, to their end. No two prompts may share a prefix."""

    prompts: int
    prompt_tokens: int
    output_tokens: int


class _History:
    """The last few steps of each kind.

    A plain window would fill with the chunks of one long prompt, or with an hour of decoding, and
    the model would forget what everything else costs.
    """

    def __init__(self) -> None:
        self.steps = 0
        self._rows = np.zeros((KINDS_OF_STEP * STEPS_PER_KIND, 8))
        self._lanes: dict[tuple[int, ...], int] = {}
        self._counts = [0] * KINDS_OF_STEP

    def add(self, shape: StepShape, elapsed_ms: float) -> bool:
        """Keeps a step, and says whether it is among the first of its kind."""
        tokens, decodes, context_tokens, pairs, encoder_tokens, _ = shape
        kind = (
            tokens.bit_length() // 3,
            int(pairs / (tokens + 1) / 2048).bit_length() // 2,
            decodes.bit_length() // 3,
            (context_tokens // 8192).bit_length() // 3,
            encoder_tokens > 0,
        )
        lane = self._lanes.setdefault(kind, len(self._lanes) % KINDS_OF_STEP)
        self.steps += 1
        self._counts[lane] += 1
        row = lane * STEPS_PER_KIND + self._counts[lane] % STEPS_PER_KIND
        self._rows[row] = (self.steps, elapsed_ms, 1, *shape[:5])
        return self._counts[lane] <= 4

    def weighted_rows(self) -> tuple[Floats, Floats]:
        """Each step's contents over its time, so that a perfect prediction sums to one."""
        kept = self._rows[self._rows[:, 0] > 0]
        weights = LEAST_WEIGHT + 0.5 ** ((self.steps - kept[:, 0]) / TUNING.fit_half_life_steps)
        return kept[:, 2:] / kept[:, 1:2], weights


class StepTimer:
    """Fits a `StepTime` to the steps that a worker has run."""

    def __init__(self) -> None:
        self.step_time = FIRST_GUESS
        self.error = 0.04
        self.calibrating = False
        self._history = _History()
        self._total_ms = 0.0
        self._staleness = 0.0
        self._prior: Floats = np.array(astuple(FIRST_GUESS))

    def observe(self, shape: StepShape, elapsed_ms: float) -> None:
        if not 0 < elapsed_ms < math.inf:
            return
        novel = self._history.add(shape, elapsed_ms)
        self._total_ms += elapsed_ms

        miss = abs(elapsed_ms / self.step_time.step_ms(shape) - 1)
        if not self.calibrating:
            # Clipped, so that one stall does not shrink the next thousand chunks.
            clipped = min(miss, 4 * self.error + 0.01)
            memory = min(self._history.steps + 8, TUNING.error_memory_steps)
            self.error = math.sqrt(self.error**2 + (clipped**2 - self.error**2) / memory)

        self._staleness += 1 / TUNING.refit_steps + elapsed_ms / TUNING.refit_ms
        if miss > TUNING.surprise:
            # Slow steps can afford a fit after each surprise; fast ones pay for one every few.
            self._staleness += elapsed_ms / 100
        if novel or self.calibrating or self._staleness >= 1:
            self._staleness = 0.0
            self._fit()

    def _fit(self) -> None:
        """Least squares on relative error, favouring recent steps and discounting outliers."""
        rows, weights = self._history.weighted_rows()
        # Only early on. Under load every step is planned to take the same time, and the rough
        # model would conclude that their contents cost nothing.
        if self.calibrating or self._history.steps <= ROUGH_FIT_STEPS:
            self._prior = _rough_fit(rows, weights)
        prior = self._prior / np.median(rows @ self._prior)
        self.step_time = StepTime(*_robust_solve(rows, weights, prior, PRIOR_WEIGHT).tolist())

    def calibration(self, longest_prompt: int, max_sequences: int) -> Iterator[Round]:
        """Rounds of synthetic requests. Run and `observe` each before asking for the next.

        Prompts grow for as long as time allows, so a GPU is measured on long ones and a CPU is
        done in a few seconds.
        """
        self.calibrating = True
        yield Round(1, 8, 2)
        # Those steps paid for lazy initialisation.
        self._history = _History()
        self._total_ms = 0.0
        yield Round(1, 8, 4)
        yield Round(min(8, max_sequences), 4, 3)
        tokens = 64
        while tokens <= longest_prompt:
            yield Round(1, tokens, 2)
            tokens *= 4
            if self._total_ms + self.step_time.unloaded_prefill_ms(tokens) > TUNING.calibration_ms:
                break
        self.calibrating = False


def _rough_fit(rows: Floats, weights: Floats) -> Floats:
    """Two numbers only: the cost of a step, and the cost of work in typical proportions."""
    shapes = np.array([[1.0, 0, 0, 0, 0, 0], astuple(TYPICAL)]).T
    guess = np.array([FIRST_GUESS.base_ms, FIRST_GUESS.prefill_token_ms])
    guess /= np.median(rows @ shapes @ guess)
    return shapes @ _robust_solve(rows @ shapes, weights, guess, PRIOR_WEIGHT / 1000)


def _robust_solve(rows: Floats, recency: Floats, prior: Floats, prior_weight: float) -> Floats:
    """Positive coefficients that bring each row's sum near one, and stay near `prior` if free."""
    rows = rows * prior
    pull = prior_weight * np.eye(len(prior))
    weights = recency
    for _ in range(3):
        weighted = rows.T * weights
        factors = _solve_above(weighted @ rows + pull, weighted.sum(axis=1) + prior_weight, 0.02)
        weights = recency / (1 + ((rows @ factors - 1) / TUNING.surprise) ** 2) ** 2
    return prior * factors


def _solve_above(matrix: Floats, target: Floats, floor: float) -> Floats:
    """Solves the normal equations, pinning to `floor` each unknown that would fall below it."""
    solution = np.linalg.solve(matrix, target)
    while solution.min() < floor * 0.999:
        lowest = solution.argmin()
        matrix[lowest], target[lowest] = np.eye(len(target))[lowest], floor
        solution = np.linalg.solve(matrix, target)
    return solution.astype(np.float64)
