"""The tokens that the modelled GPU gives, so that a client can check a stream without an engine."""

from collections.abc import Sequence

import numpy as np

# Whole words, in the default model's vocabulary.
FIRST_WORD, WORDS = 1000, 20_000
MODULUS = 2**64
_SPREAD = 0x9E3779B97F4A7C15


def digest_of(tokens: Sequence[int], seed: int = 0) -> int:
    """A sum over (token, position), so that a long prompt takes one pass of numpy."""
    mixed = np.array(tokens, np.uint64) + (np.arange(len(tokens), dtype=np.uint64) << np.uint64(20))
    mixed = (mixed + np.uint64(1)) * np.uint64(_SPREAD)
    return (int((mixed ^ (mixed >> np.uint64(29))).sum()) + seed * _SPREAD) % MODULUS


def extended(digest: int, token: int, position: int) -> int:
    mixed = (token + (position << 20) + 1) * _SPREAD % MODULUS
    return (digest + (mixed ^ (mixed >> 29))) % MODULUS


def answer(prompt: Sequence[int], length: int, seed: int = 0) -> list[int]:
    digest, tokens = digest_of(prompt, seed), []
    for position in range(len(prompt), len(prompt) + length):
        tokens.append(FIRST_WORD + digest % WORDS)
        digest = extended(digest, tokens[-1], position)
    return tokens
