"""The steady-state limit: the highest rate that a fleet could keep up with perfect scheduling.

It assumes even arrivals, one endless prefix cache, no bound on KV memory, and every step within the
gap target. The best steps depend on the curve. A mixture of experts wants few large ones, and a
kernel that is slow at some batch size is best avoided. So a linear program picks, from a sample of
all the steps that fit the gap, the mix that gets through the workload soonest.
"""

import functools
import itertools
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.optimize import linprog

from scheduler.simulation.workload import Profile, Workload
from scheduler.step_time import StepShape, attention_pairs

Floats = NDArray[np.float64]

# Batch and chunk sizes are sampled this many times for each doubling.
SIZES_PER_DOUBLING = 2
# A mixed fleet shares out requests in this many groups, each of those that suit its devices alike.
GROUPS = 256


def limit_rps(workload: Workload, fleet: Sequence[Profile], gap_ms: float) -> float:
    work = _work(workload)
    replicas = Counter(fleet)
    # For each kind of device and each request, the least time that its replicas would need.
    costs_ms = np.array(
        [work @ _prices_ms(p, work, gap_ms) / (count * p.ranks) for p, count in replicas.items()]
    )
    return 1000 * len(work) / _shortest_span_ms(costs_ms)


def _work(workload: Workload) -> Floats:
    """A row for each request: its prefill tokens, decodes, context tokens and attention pairs."""
    seen: set[int] = set()
    rows = []
    for request in workload.requests:
        prompt, decodes = request.prompt_tokens, request.output_tokens - 1
        spans = sum(key in seen for key in request.prefix_keys)
        seen.update(request.prefix_keys)
        cached = min(max(spans * workload.span_tokens, request.cached_tokens), prompt - 1)
        context = decodes * (prompt + (decodes + 1) / 2)
        rows.append((prompt - cached, decodes, context, attention_pairs(cached, prompt - cached)))
    return np.array(rows)


def _prices_ms(profile: Profile, work: Floats, gap_ms: float) -> Floats:
    """Prices for the four kinds of work, such that no step takes less time than its contents cost.

    Any such prices give a lower bound on a schedule's time. These give the highest one for `work`,
    which by duality is the time of the best mix of steps.
    """
    tokens, decodes, context, pairs = work.T
    contexts = _spanning(context[decodes > 0] / decodes[decodes > 0])
    steps = list(_steps_within(profile, gap_ms, contexts, _spanning(pairs / tokens)))
    per_ms = np.array([step[:4] for step in steps])
    per_ms /= np.array([_even_step_ms(profile, step) for step in steps])[:, None]
    # The four kinds differ a millionfold in size, which the solver's tolerances cannot take.
    scale = np.maximum(per_ms.max(axis=0), 1e-9)
    totals = work.sum(axis=0) / scale
    return linprog(-totals / totals.max(), per_ms / scale, np.ones(len(steps))).x / scale


def _even_step_ms(profile: Profile, shape: StepShape) -> float:
    """Ranks do the most in a step when all do the same."""
    return profile.step_ms([shape] * profile.ranks)


def _spanning(lengths: Floats) -> list[int]:
    """Lengths from the least to the greatest of these, a factor of three or less apart."""
    if not len(lengths):
        return [1]
    least, most = max(lengths.min(), 1), np.ceil(lengths.max())
    return sorted({int(n) for n in np.geomspace(least, most, int(np.log(most / least)) + 2)})


def _steps_within(
    profile: Profile, gap_ms: float, contexts: Sequence[int], depths: Sequence[int]
) -> Iterator[StepShape]:
    """A sample of the steps that fit the gap, with the fullest at each batch size.

    A chunk's depth is the mean number of tokens that its own attend to. The smallest steps are
    included whatever they take, so that a target which cannot be met still has a limit.
    """

    def fitting(most: int, least: int, step: Callable[[int], StepShape]) -> list[StepShape]:
        step_ms = functools.partial(_even_step_ms, profile)
        largest = max(
            bisect_right(range(1, most + 1), gap_ms, key=lambda n: step_ms(step(n))), least
        )
        doublings = np.arange(0, largest.bit_length(), 1 / SIZES_PER_DOUBLING)
        sizes = {int(size) for size in 2**doublings if size < largest} | {largest}
        return [step(size) for size in sorted(sizes) if size]

    def batches(context: int) -> list[StepShape]:
        return fitting(profile.max_sequences, 1, lambda n: StepShape(0, n, n * context))

    def with_chunks(batch: StepShape, depth: int) -> list[StepShape]:
        decodes, context = batch.decodes, batch.context_tokens
        least = 0 if decodes else profile.block_size
        return fitting(
            profile.chunk_size, least, lambda n: StepShape(n, decodes, context, n * depth)
        )

    decode_steps = [batch for context in contexts for batch in batches(context)]
    yield from decode_steps
    for batch, depth in itertools.product([StepShape(), *decode_steps], depths):
        yield from with_chunks(batch, depth)


def _shortest_span_ms(costs_ms: Floats) -> float:
    """How soon all kinds of device can finish, when each takes the requests that suit it best."""
    kinds, requests = costs_ms.shape
    if kinds == 1:
        return float(costs_ms.sum())
    alike = np.array_split(
        np.argsort(costs_ms[0] / costs_ms[1:].mean(axis=0)), min(GROUPS, requests)
    )
    group_ms = np.array([costs_ms[:, group].sum(axis=1) for group in alike]).T
    # The unknowns are each kind's share of each group, and last the time by which all are done.
    busy = sparse.hstack([sparse.block_diag(list(group_ms[:, None])), -np.ones((kinds, 1))])
    shares = sparse.hstack([*[sparse.eye(len(alike))] * kinds, np.zeros((len(alike), 1))])
    objective = np.append(np.zeros(group_ms.size), 1)
    return float(linprog(objective, busy, np.zeros(kinds), shares, np.ones(len(alike))).fun)
