"""The modelled GPU's tokens and logprobs, so that a client can check a stream without an engine.

A digest of all the tokens so far ranks the vocabulary for the next position. The device takes the
first in rank, so a token that is lost, repeated or misplaced changes every later one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# These token ids are whole words in the default model's vocabulary.
FIRST_WORD, WORDS = 1000, 20_000
MODULUS = 2**64
_SPREAD = 0x9E3779B97F4A7C15

Digests = NDArray[np.uint64]
TokenIds = NDArray[np.int64]


class Scores(NamedTuple):
    logprobs: NDArray[np.float32]
    ranks: NDArray[np.int64]
    """The likeliest token has rank 1, as in vLLM."""


def answer(prompt: Sequence[int], length: int, seed: int = 0) -> list[int]:
    """The tokens that the device generates after this prompt."""
    digest, tokens = digest_of(prompt, seed), []
    for position in range(len(prompt), len(prompt) + length):
        tokens.append(likeliest(digest))
        digest = extended(digest, tokens[-1], position)
    return tokens


def logprobs_of(tokens: Sequence[int], seed: int = 0) -> list[float]:
    """The logprob of each token but the first, be it the prompt's or generated."""
    scores = score(digests_of(tokens, seed)[:-1], np.array(tokens[1:], np.int64)[:, None])
    return scores.logprobs[:, 0].tolist()


def top_logprobs(tokens: Sequence[int], count: int, seed: int = 0) -> dict[int, float]:
    """The `count` likeliest tokens to follow these, in order, with their logprobs."""
    digests = digests_of(tokens, seed)[-1:]
    top = ranked_tokens(digests, count)
    return dict(zip(top[0].tolist(), score(digests, top).logprobs[0].tolist(), strict=True))


def likeliest(digest: int) -> int:
    return FIRST_WORD + digest % WORDS


def digest_of(tokens: Sequence[int], seed: int = 0) -> int:
    return int(digests_of(tokens, seed)[-1])


def digests_of(tokens: Sequence[int], seed: int = 0) -> Digests:
    """The digest after each token. It is a sum, so that a long prompt takes one pass of numpy."""
    return _terms(tokens, 0).cumsum() + np.uint64(seed * _SPREAD % MODULUS)


def extended(digest: int, token: int, position: int) -> int:
    """The digest after one more token. This is `_terms` in plain integers, which is faster."""
    mixed = (token + (position << 20) + 1) * _SPREAD % MODULUS
    return (digest + (mixed ^ (mixed >> 29))) % MODULUS


def preceding(digest: int, last_tokens: Sequence[int], length: int) -> Digests:
    """The digest before each of the last tokens of a text that has this digest and length."""
    terms = _terms(last_tokens, length - len(last_tokens))
    return np.uint64(digest) - terms[::-1].cumsum()[::-1]


def ranked_tokens(digests: Digests, count: int) -> TokenIds:
    """A row of the likeliest tokens after each digest: the words in rotation, then all the rest."""
    places = np.arange(count)
    words = FIRST_WORD + (_first_words(digests) + places) % WORDS
    others = np.where(places < WORDS + FIRST_WORD, places - WORDS, places)
    return np.where(places < WORDS, words, others)


def score(digests: Digests, tokens: TokenIds) -> Scores:
    """Scores a row of candidate tokens after each digest."""
    as_word = (tokens - FIRST_WORD - _first_words(digests)) % WORDS
    as_other = np.where(tokens < FIRST_WORD, tokens + WORDS, tokens)
    places = np.where((tokens >= FIRST_WORD) & (tokens < FIRST_WORD + WORDS), as_word, as_other)
    # For any positive `spread` these probabilities fall with rank, and their series sums to 1.
    spread = 0.1 + (digests >> np.uint64(54))[:, None] / 1024
    probabilities = spread / ((places + spread) * (places + spread + 1))
    return Scores(np.log(probabilities).astype(np.float32), places + 1)


def _first_words(digests: Digests) -> TokenIds:
    return (digests % np.uint64(WORDS)).astype(np.int64)[:, None]


def _terms(tokens: Sequence[int], start: int) -> Digests:
    positions = np.arange(start, start + len(tokens), dtype=np.uint64)
    mixed = np.array(tokens, np.uint64) + (positions << np.uint64(20)) + np.uint64(1)
    mixed *= np.uint64(_SPREAD)
    return mixed ^ (mixed >> np.uint64(29))
