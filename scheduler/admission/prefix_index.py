"""Which replicas hold which prompt prefixes, as they themselves report it."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple


class Match(NamedTuple):
    spans: int
    holders: int
    """The bits of the replicas that hold exactly this many spans of the prompt."""


class PrefixIndex:
    """Maps each prefix key to the replicas that hold it.

    Each replica is one bit of an integer, so one look-up answers for the whole cluster.
    """

    def __init__(self, keys_per_replica: int) -> None:
        self._keys_per_replica = keys_per_replica
        self._holders: dict[int, int] = {}
        self._held: dict[int, set[int]] = {}

    def __len__(self) -> int:
        return len(self._holders)

    def update(self, bit: int, added: Sequence[int], evicted: Sequence[int]) -> None:
        holders, held = self._holders, self._held.setdefault(bit, set())
        for key in evicted:
            if key in held:
                held.remove(key)
                if others := holders.pop(key) ^ bit:
                    holders[key] = others
        for key in added[: self._keys_per_replica - len(held)]:
            held.add(key)
            holders[key] = holders.get(key, 0) | bit

    def forget(self, bit: int) -> None:
        self.update(bit, (), list(self._held.get(bit, ())))

    def matches(self, keys: Sequence[int]) -> list[Match]:
        """How much of a prompt the replicas hold, longest first."""
        holders_of = self._holders.get
        bits = holders_of(keys[0], 0) if keys else 0
        matches, spans = [], 0
        while bits:
            # Caches evict a prompt from its end, so holding a span implies holding those before.
            spans = bisect_left(keys, True, spans, key=lambda key: bits & ~holders_of(key, 0) > 0)
            further = bits & holders_of(keys[spans], 0) if spans < len(keys) else 0
            matches.append(Match(spans, bits ^ further))
            bits = further
        return matches[::-1]
