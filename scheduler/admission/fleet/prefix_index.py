"""Which ranks hold which prompt prefixes, or are about to."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import NamedTuple


class Match(NamedTuple):
    spans: int
    holders: int
    """The bits of the ranks that can skip exactly this many spans of the prompt."""


class PrefixIndex:
    """Maps each prefix key to the ranks that hold it.

    Each rank is one bit of an integer, so one look-up answers for the whole cluster.

    A key means one of two things. A full-attention cache can resume anywhere, so its key stands for
    the whole span and implies the keys before it. A sliding-window or Mamba cache can resume only
    at a checkpoint. Its key says that there is one within the span, and nothing about other spans.

    Ranks report their keys. Those of a prompt that has just been placed are promised, and count
    like any others until a report confirms them or they are retracted.
    """

    def __init__(self, keys_per_rank: int) -> None:
        self._keys_per_rank = keys_per_rank
        self._holders: dict[int, int] = {}
        self._held: dict[int, set[int]] = {}
        self._promised: dict[int, set[int]] = {}
        self._checkpointed = 0
        """The bits of the ranks whose keys stand for checkpoints."""

    def __len__(self) -> int:
        return len(self._holders)

    def update(self, bit: int, added: Sequence[int], evicted: Sequence[int]) -> None:
        if promised := self._promised.get(bit):
            promised.difference_update(added)
        self._change(bit, added, evicted)

    def promise(self, bit: int, keys: Iterable[int]) -> list[int]:
        """Returns those of the keys that are new to the rank."""
        held = self._held.get(bit, ())
        new = [key for key in keys if key not in held]
        self._promised.setdefault(bit, set()).update(new)
        self._change(bit, new, ())
        return new

    def retract(self, bit: int, keys: Iterable[int]) -> None:
        """Removes those of the keys that are still only promised."""
        if (promised := self._promised.get(bit)) and (broken := promised.intersection(keys)):
            promised -= broken
            self._change(bit, (), broken)

    def _change(self, bit: int, added: Sequence[int], evicted: Iterable[int]) -> None:
        holders, held = self._holders, self._held.setdefault(bit, set())
        for key in evicted:
            if key in held:
                held.remove(key)
                if others := holders.pop(key) ^ bit:
                    holders[key] = others
        for key in added[: self._keys_per_rank - len(held)]:
            held.add(key)
            holders[key] = holders.get(key, 0) | bit

    def holds_checkpoints(self, bit: int) -> None:
        self._checkpointed |= bit

    def forget(self, bit: int) -> None:
        self._checkpointed &= ~bit
        self._promised.pop(bit, None)
        self._change(bit, (), list(self._held.get(bit, ())))

    def matches(self, keys: Sequence[int]) -> list[Match]:
        """How much of a prompt the ranks hold, longest first."""
        holders_of = self._holders.get
        bits = holders_of(keys[0], 0) & ~self._checkpointed if keys else 0
        matches, spans = [], 0
        while bits:
            # Caches evict a prompt from its end, so holding a span implies holding those before.
            spans = bisect_left(keys, True, spans, key=lambda key: bits & ~holders_of(key, 0) > 0)
            further = bits & holders_of(keys[spans], 0) if spans < len(keys) else 0
            matches.append(Match(spans, bits ^ further))
            bits = further
        if self._checkpointed:
            matches = sorted(matches + self._checkpoint_matches(keys))
        return matches[::-1]

    def _checkpoint_matches(self, keys: Sequence[int]) -> list[Match]:
        """Each rank's last checkpoint in the prompt, counted as the whole spans before it."""
        holders, unmatched, matches = self._holders, self._checkpointed, []
        for spans in compress(range(len(keys) - 1, 0, -1), map(holders.get, reversed(keys))):
            if bits := holders[keys[spans]] & unmatched:
                matches.append(Match(spans, bits))
                unmatched ^= bits
        return matches
