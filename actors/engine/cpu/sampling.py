"""Sampling, in place of the compiled functions that vLLM's CPU runner calls by these names.

`slots` gives each row of logits its request's index in the runner's tables.
"""

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)

# A uniform number above this gives Gumbel noise below `_USUAL_NOISE_LIMIT`.
_RARE = 2.0**-10
_USUAL_NOISE_LIMIT = -np.log(_RARE)


@njit
def _hash(key: np.uint64, counter: int) -> np.uint64:
    """Output number `counter` of the SplitMix64 generator seeded with `key`."""
    x = key + (np.uint64(counter) + np.uint64(1)) * _GOLDEN_RATIO
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@njit("int64(float32[::1], int64, int64)", cache=True, nogil=True)
def _draw(logits: NDArray[np.float32], seed: int, position: int) -> int:
    """The token with the largest logit plus Gumbel noise, a hash of seed, position and token.

    Unlike one draw from the cumulative distribution, the winner rarely changes when rounding moves
    the logits a little, as it does in another batch or on another worker.
    """
    key = _hash(_hash(np.uint64(seed), 0), position)
    winner, best = 0, -np.inf
    for token, logit in enumerate(logits):
        uniform = (np.int64(_hash(key, token) >> np.uint64(12)) + 0.5) * 2.0**-52
        # Most tokens could not win even with the largest usual noise, so skip their logarithms.
        if uniform > _RARE and logit + _USUAL_NOISE_LIMIT <= best:
            continue
        score = logit - np.log(-np.log1p(-uniform))
        if score > best:
            winner, best = token, score
    return winner


def gumbel_sample_cpu(
    logits: Tensor,
    slots: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    """One token for each row: the likeliest at temperature 0, otherwise a seeded draw."""
    rows = slots.numpy()
    settings = temperatures.numpy()[rows], seeds.numpy()[rows], positions.numpy()
    tokens = np.empty(len(rows), np.int64)
    # Rows are converted to float32 one at a time, so that each stays in the processor's cache.
    widened = torch.empty(logits.shape[1], dtype=torch.float32)
    scores = widened.numpy()
    for row, (temperature, seed, position) in enumerate(zip(*settings, strict=True)):
        widened.copy_(logits[row])
        if temperature == 0:
            tokens[row] = scores.argmax()
        else:
            tokens[row] = _draw(
                scores / temperature if apply_temperature else scores, seed, position
            )
    return torch.from_numpy(tokens)


def apply_top_k_top_p(
    logits: Tensor, top_k: Tensor | None, top_p: Tensor | None, has_topp_only_rows: bool = True
) -> Tensor:
    """Masks what lies outside each row's top k, then its top p. Tokens that tie stay together.

    vLLM's fallback sorts every row of the batch with torch, which is far slower than numpy's sort.
    """
    if top_k is None and top_p is None:
        return logits
    logits = logits.float()
    for row, scores in enumerate(logits.numpy()):
        k = len(scores) if top_k is None else int(top_k[row])
        p = 1.0 if top_p is None else float(top_p[row])
        if k == len(scores) and p == 1:
            continue
        ranked = np.sort(scores)[::-1]
        cutoff = ranked[k - 1]
        if p < 1:
            mass = np.exp(ranked[ranked >= cutoff] - ranked[0]).cumsum(dtype=np.float64)
            cutoff = ranked[mass.searchsorted(p * mass[-1])] if mass.size else cutoff
        scores[scores < cutoff] = -np.inf
    return logits


def apply_logit_bias_cpu(
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    allowed_counts: Tensor,
    allowed_tokens: Tensor,
    bias_counts: Tensor,
    bias_tokens: Tensor,
    biases: Tensor,
    min_lengths: Tensor,
    stop_counts: Tensor,
    has_grammar: Tensor,
    stop_tokens: Tensor,
    any_has_grammar: bool,
) -> None:
    """Applies `allowed_token_ids`, `logit_bias` and `min_tokens`, in that order."""
    for scores, slot, position in zip(logits, slots.tolist(), positions.tolist(), strict=True):
        if count := int(allowed_counts[slot]):
            tokens = allowed_tokens[slot, :count]
            kept = scores[tokens]
            scores.fill_(-torch.inf)[tokens] = kept
        if count := int(bias_counts[slot]):
            scores[bias_tokens[slot, :count]] += biases[slot, :count]
        if (count := int(stop_counts[slot])) and position + 1 < min_lengths[slot]:
            tokens = stop_tokens[slot, :count]
            kept = scores[tokens]
            scores[tokens] = -torch.inf
            # A finished grammar allows nothing but a stop, and that outranks `min_tokens`.
            if has_grammar[slot] and scores.max() == -torch.inf:
                scores[tokens] = kept
