"""Chooses the model that answers a request for an alias.

The choice is a hash of the session, so every gateway makes the same one with nothing shared. When
the weights change, only as many sessions move as must.
"""

import hashlib
import math
from collections.abc import Mapping

from cachetools import LRUCache

REMEMBERED_OPENINGS = 10_000


def choose(weights: Mapping[str, float], session: bytes) -> str:
    """Weighted rendezvous hashing."""

    def score(name: str) -> float:
        digest = hashlib.blake2b(session + name.encode(), digest_size=6).digest()
        return -weights[name] / math.log((int.from_bytes(digest) + 0.5) / 2**48)

    return max(weights, key=score)


class Openings:
    """Holds how recent conversations began. That names a session whose client gives it no name."""

    def __init__(self) -> None:
        self._seen = LRUCache[bytes, None](REMEMBERED_OPENINGS)

    def session(self, opening: bytes, is_first_turn: bool) -> bytes | None:
        """None for a first turn that has come before, or one common question would skew a split."""
        if is_first_turn:
            if opening in self._seen:
                return None
            self._seen[opening] = None
        return opening
