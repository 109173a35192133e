"""The arithmetic of fitting a `StepTime` to timed steps.

The unknowns are the time of a prefill step at each knot, the time of a decode step at each knot,
and six costs that are straight lines. A step's time is linear in these, so this is least squares.
"""

import numpy as np
from numpy.typing import NDArray

from scheduler.step_time import StepTime
from scheduler.tuning import TUNING

Floats = NDArray[np.float64]

KNOTS = 14
KNOT_TOKENS = 2.0 ** np.arange(KNOTS)
PREFILL, DECODE = slice(0, KNOTS), slice(KNOTS, 2 * KNOTS)
STREAM, CONTEXT, PAIR, ENCODER, DRAFT, OWN = range(2 * KNOTS, UNKNOWNS := 2 * KNOTS + 6)

# Devices differ a hundredfold in speed, but only a few times in what these cost beside a prefill
# token. The proportions stand in for any term that the steps seen so far say nothing about.
PER_STEP = np.zeros(UNKNOWNS)
PER_STEP[PREFILL] = PER_STEP[DECODE] = 1
PER_STEP[DRAFT] = 0.1
PER_TOKEN = np.array([*KNOT_TOKENS, *KNOT_TOKENS, 0.2, 1 / 400, 1 / 8000, 1, 0, 0.3])
PER_STREAM = np.zeros(UNKNOWNS)
PER_STREAM[DECODE], PER_STREAM[STREAM] = KNOT_TOKENS, 1
FIRST_GUESS = 10.0 * PER_STEP + 0.05 * PER_TOKEN
# No unknown falls below this share of its prior.
FLOOR = 0.02
ROBUST_PASSES = 3
# The line spans 8 to 32 tokens at the least, which calibration always times. Between smaller steps
# the slope is mostly noise, and a steep one would cut every chunk to a token or two.
LEAST_FULL_KNOT = 5


def _penalty() -> Floats:
    """The cost of departing from the prior. It is less when neighbouring knots depart together."""
    unit = np.eye(UNKNOWNS)
    along = np.vstack([np.diff(unit[PREFILL], axis=0), np.diff(unit[DECODE], axis=0)])
    across = unit[PREFILL] - unit[DECODE]
    anchor = np.where(np.arange(UNKNOWNS) < 2 * KNOTS, 0.02, 1.0)
    smooth = along.T @ along + 0.1 * across.T @ across
    return TUNING.fit_smoothness * smooth + TUNING.fit_prior_weight * np.diag(anchor)


PENALTY = _penalty()


def features(shapes: Floats) -> Floats:
    """For each step, given as a row of `StepShape`'s fields, how much of each unknown it has."""
    tokens, decodes, context_tokens, pairs, encoder_tokens, drafts, others = shapes.T
    total = np.maximum(tokens + decodes + drafts, 1)
    knot = np.minimum(np.log2(total).astype(np.intp), KNOTS - 2)
    beyond = total / KNOT_TOKENS[knot] - 1
    knot += KNOTS * (tokens == 0)
    rows, each = np.zeros((len(shapes), UNKNOWNS)), np.arange(len(shapes))
    rows[each, knot], rows[each, knot + 1] = 1 - beyond, beyond
    rows[:, STREAM] = (decodes + drafts) * (tokens > 0)
    rows[:, CONTEXT], rows[:, PAIR], rows[:, ENCODER] = context_tokens, pairs, encoder_tokens
    rows[:, DRAFT] = drafts / np.maximum(decodes, 1)
    # The curves are for tokens on one rank. Those on other ranks hide their own time behind it.
    rows[:, OWN] = -others
    return rows


def rough_fit(rows: Floats, weights: Floats) -> Floats:
    """Fits three numbers only: the cost of a step, of a token, and of a stream beyond its token."""
    parts = np.array([10.0 * PER_STEP, 0.05 * PER_TOKEN, 0.05 * PER_STREAM]).T
    penalty = TUNING.fit_prior_weight / 1000 * np.eye(3)
    return parts @ _robust_solve(rows @ parts, weights, np.ones(3), penalty)


def fit(rows: Floats, weights: Floats, prior: Floats) -> Floats:
    """`rows` are each step's features over its time, so that a perfect prediction sums to 1."""
    unknowns = _robust_solve(rows, weights, prior, PENALTY)
    # More tokens never take less time. Planning relies on that to invert the curve.
    for curve in PREFILL, DECODE:
        unknowns[curve] = np.maximum.accumulate(unknowns[curve])
    return unknowns


def step_time_of(unknowns: Floats, full_step_ms: float, ranks: int = 1) -> StepTime:
    """Splits the curves into bends, and a line through the steps that take about `full_step_ms`."""
    prefill_ms, stream_ms = unknowns[PREFILL], unknowns[STREAM]
    knot = min(max(int(np.searchsorted(prefill_ms, full_step_ms)), LEAST_FULL_KNOT), KNOTS - 1)
    while True:
        low, high = knot - 2, knot
        token_ms = (prefill_ms[high] - prefill_ms[low]) / (KNOT_TOKENS[high] - KNOT_TOKENS[low])
        # Where the curve is flat, the line must reach on to where tokens begin to cost something.
        if knot == KNOTS - 1 or token_ms > 0.5 * prefill_ms[-1] / KNOT_TOKENS[-1]:
            break
        knot += 1
    token_ms = max(token_ms, FLOOR * prefill_ms[-1] / KNOT_TOKENS[-1])
    base_ms = max(prefill_ms[low] - token_ms * KNOT_TOKENS[low], FLOOR * prefill_ms[0])
    line_ms = base_ms + token_ms * KNOT_TOKENS
    return StepTime(
        base_ms=float(base_ms),
        prefill_token_ms=float(token_ms),
        decode_ms=float(token_ms + stream_ms),
        context_token_ms=float(unknowns[CONTEXT]),
        pair_ms=float(unknowns[PAIR]),
        encoder_token_ms=float(unknowns[ENCODER]),
        draft_ms=float(unknowns[DRAFT]),
        prefill_bends_ms=tuple((prefill_ms - line_ms).tolist()),
        decode_bends_ms=tuple((unknowns[DECODE] - line_ms - stream_ms * KNOT_TOKENS).tolist()),
        own_token_ms=float(min(unknowns[OWN], (1 - FLOOR) * token_ms)) if ranks > 1 else 0.0,
    )


def _robust_solve(rows: Floats, recency: Floats, prior: Floats, penalty: Floats) -> Floats:
    """Positive unknowns that bring each row's sum near 1. Outliers count for less in each pass."""
    prior = prior / np.median(rows @ prior)
    rows, weights, pull = rows * prior, recency, penalty.sum(axis=1)
    for _ in range(ROBUST_PASSES):
        weighted = rows.T * weights
        factors = _solve_above_floor(weighted @ rows + penalty, weighted.sum(axis=1) + pull)
        weights = recency / (1 + ((rows @ factors - 1) / TUNING.surprise) ** 2) ** 2
    return prior * factors


def _solve_above_floor(matrix: Floats, target: Floats) -> Floats:
    """Solves the normal equations, pinning to `FLOOR` each unknown that would fall below it."""
    solution = np.linalg.solve(matrix, target)
    while solution.min() < FLOOR * 0.999:
        lowest = solution.argmin()
        matrix[lowest], target[lowest] = np.eye(len(target))[lowest], FLOOR
        solution = np.linalg.solve(matrix, target)
    return solution.astype(np.float64)
