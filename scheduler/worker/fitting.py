"""Learns a worker's step time, and how far to trust it, from the steps that it runs."""

import math
import statistics

import numpy as np

from scheduler.step_time import StepShape, StepTime
from scheduler.targets import Targets
from scheduler.tuning import TUNING
from scheduler.worker import curve_fit
from scheduler.worker.curve_fit import Floats

KINDS_OF_STEP = 128
STEPS_PER_KIND = 12
# An old step still counts for this much, since it may be the only one of its kind.
LEAST_WEIGHT = 0.02
# The first steps of a new kind each bring on a fit.
NOVEL_STEPS = 2


class _History:
    """Holds the last few steps of each kind.

    A plain window would fill with the chunks of one long prompt, or with an hour of decoding, and
    the model would forget what everything else costs.
    """

    def __init__(self) -> None:
        self.steps = 0
        self._slots: dict[int, tuple[float, ...]] = {}
        self._lanes: dict[tuple[int, ...], int] = {}
        self._counts = [0] * KINDS_OF_STEP
        self._rows = np.zeros((KINDS_OF_STEP * STEPS_PER_KIND, 3 + len(StepShape._fields)))
        """Each step's number, its time, the logarithm of how that is rescaled, and its shape."""

    def add(self, shape: StepShape, elapsed_ms: float) -> bool:
        """Keeps a step, and says whether it is among the first of its kind."""
        tokens, decodes, context_tokens, pairs, encoder_tokens, drafts, others = shape
        kind = (
            tokens > 0,
            (tokens + decodes + drafts).bit_length(),
            int(pairs / (tokens + 1) / 2048).bit_length() // 2,
            (context_tokens // 16_384).bit_length() // 2,
            encoder_tokens > 0,
            drafts > 0,
            2 * others > shape.tokens,
        )
        lane = self._lanes.setdefault(kind, len(self._lanes) % KINDS_OF_STEP)
        self.steps += 1
        self._counts[lane] = count = self._counts[lane] + 1
        # Most steps are overwritten before the next fit, so only a fit copies them into the array.
        slot = lane * STEPS_PER_KIND + count % STEPS_PER_KIND
        self._slots[slot] = self.steps, elapsed_ms, 0.0, *shape
        return count <= NOVEL_STEPS

    def rescale(self, factor: float, before_step: int) -> None:
        """No step moves further from its own time than the largest single change.

        A device that keeps changing speed is seen to slow more often than to recover. The changes
        would otherwise pile up without end on the kinds of step that it is not running.
        """
        self._store()
        older, change = self._rows[:, 0] < before_step, math.log(factor)
        shifts = self._rows[older, 2]
        most = np.maximum(np.abs(shifts), abs(change))
        self._rows[older, 2] = np.clip(shifts + change, -most, most)

    def _store(self) -> None:
        if self._slots:
            self._rows[list(self._slots)] = list(self._slots.values())
            self._slots.clear()

    def weighted_rows(self) -> tuple[Floats, Floats]:
        """Each step's features over its time, and a weight that favours the recent ones."""
        self._store()
        kept = self._rows[self._rows[:, 0] > 0]
        weights = LEAST_WEIGHT + 0.5 ** ((self.steps - kept[:, 0]) / TUNING.fit_half_life_steps)
        return curve_fit.features(kept[:, 3:]) / (kept[:, 1:2] * np.exp(kept[:, 2:3])), weights


class StepTimer:
    """Holds the `StepTime` that best fits a worker's steps, and the error that sets its margin."""

    def __init__(self, targets: Targets, ranks: int = 1) -> None:
        self.targets = targets
        self.ranks = ranks
        self.error = TUNING.first_step_error
        """The root mean square of how far prefill steps overrun their predictions, as a share."""
        self.calibrating = False
        self.total_ms = 0.0
        """The device time of the steps since calibration began."""
        self.step_time: StepTime = curve_fit.step_time_of(curve_fit.FIRST_GUESS, 50.0, ranks)
        self._history = _History()
        self._prior = curve_fit.FIRST_GUESS
        self._unknowns = self._prior
        self._calibrated = False
        self.most_timed_tokens = 0
        self._staleness = 0.0
        self._surprises: list[float] = []
        """Time over prediction, for the latest run of steps that all missed on one side."""
        self._error_weight = TUNING.first_error_steps

    @property
    def full_step_tokens(self) -> int:
        """The prefill that fits the default gap on an idle device."""
        gap_ms = Targets().gap_for(self.step_time)
        return max(self.step_time.tokens_on_curve(gap_ms - self.step_time.base_ms, 0, 0), 16)

    def trusted(self, tokens: int) -> int:
        """As many of these prefill tokens as can be priced from the steps timed so far."""
        return min(tokens, TUNING.extrapolation * self.most_timed_tokens or tokens)

    def begin_calibration(self) -> None:
        self.calibrating, self.total_ms, self._history = True, 0.0, _History()

    def end_calibration(self) -> None:
        # Later fits start from this one. Under load every step is planned to take the same time,
        # and such steps alone would suggest that their contents cost nothing.
        self.calibrating, self._calibrated, self._prior = False, True, self._unknowns

    def observe(self, shape: StepShape, elapsed_ms: float) -> None:
        if not 0 < elapsed_ms < math.inf:
            return
        novel = self._history.add(shape, elapsed_ms)
        if shape.prefill_tokens > self.most_timed_tokens:
            self.most_timed_tokens = shape.prefill_tokens
        predicted_ms = self.step_time.step_ms(shape)
        overrun = elapsed_ms / predicted_ms - 1
        if self.calibrating:
            # A kernel that compiles on first use must not take the time of the rounds to come.
            self.total_ms += min(elapsed_ms, 4 * predicted_ms)
            if self._history.steps == 1:
                self.fit()
            return
        if self._calibrated:
            # No margin could cover a stall, so it is no reason to shrink the chunks.
            if shape.prefill_tokens and overrun < TUNING.max_margin:
                self._track_error(overrun, predicted_ms)
            if not novel:
                self._follow_speed(overrun)

        self._staleness += 1 / TUNING.refit_steps + elapsed_ms / TUNING.refit_ms
        if abs(overrun) > TUNING.surprise:
            # Slow steps can afford a fit after each surprise; fast ones pay for one every few.
            self._staleness += elapsed_ms / 100
        if novel or self._staleness >= 1:
            self._staleness = 0.0
            self.fit()

    def _track_error(self, overrun: float, predicted_ms: float) -> None:
        """Only overruns can break the gap, and only in steps that come near it."""
        weight = min(predicted_ms / self.targets.gap_for(self.step_time), 1) ** 2
        self._error_weight = min(self._error_weight + weight, TUNING.error_memory_steps)
        # Half of all steps overrun, so doubling their squares gives the noise's own variance.
        # They are clipped, so that one slow step does not shrink the next thousand chunks.
        square = 2 * min(max(overrun, 0), 4 * self.error + 0.01) ** 2
        variance = self.error**2 + (square - self.error**2) * weight / self._error_weight
        self.error = math.sqrt(variance)

    def _follow_speed(self, overrun: float) -> None:
        """When the device changes speed, so do the kinds of step that it has not run since."""
        run = self._surprises
        if run and (abs(overrun) <= TUNING.surprise or (overrun > 0) != (run[0] > 1)):
            run.clear()
        if abs(overrun) > TUNING.surprise:
            run.append(1 + overrun)
        if len(run) == TUNING.surprises_to_rescale:
            self._history.rescale(statistics.median(run), self._history.steps - len(run) + 1)
            self._staleness = 1.0
            run.clear()

    def fit(self) -> None:
        """`observe` calls this when it is due, except during calibration."""
        if not self._history.steps:
            return
        rows, weights = self._history.weighted_rows()
        if not self._calibrated:
            self._prior = curve_fit.rough_fit(rows, weights)
        self._unknowns = unknowns = curve_fit.fit(rows, weights, self._prior)
        gap_ms = self.targets.gap_for(self.step_time)
        self.step_time = curve_fit.step_time_of(unknowns, gap_ms, self.ranks)
