"""Sums on prefix keys. A prompt has one for each span, and each key covers all the spans before."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

K = TypeVar("K", bound=Hashable)


def common_spans(keys: Sequence[int], others: Sequence[int], least: int = 0) -> int:
    """How many spans two prompts begin with alike, or `least` if that is no more."""
    both = min(len(keys), len(others))
    if least >= both or keys[least] != others[least]:
        return least
    return bisect_left(range(both), True, least, key=lambda n: keys[n] != others[n])


def count_down(counts: Counter[K], keys: Iterable[K]) -> list[K]:
    """Takes one from each key's count, and returns those that have none left."""
    ended = []
    for key in keys:
        if left := counts[key] - 1:
            counts[key] = left
        else:
            counts.pop(key)
            ended.append(key)
    return ended
