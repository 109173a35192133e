"""Finds a running server's capacity in few tries, since each takes over two minutes."""

import math
from collections.abc import Callable
from typing import NamedTuple

STRIDE = 1.14
MOST_TRIES = 6


class Bracket(NamedTuple):
    good_rps: float = 0.0
    """The highest rate that was sustained."""
    bad_rps: float = math.inf
    """The lowest that was not."""


def bracket(
    sustains: Callable[[float], bool], guess_rps: float, limit_rps: float = math.inf
) -> Bracket:
    """Rates a stride apart on either side of the capacity, or the nearest that the tries reach.

    No rate above `limit_rps` is tried, since none could be kept up.
    """
    found, rate_rps = Bracket(), guess_rps
    for tries in range(1, MOST_TRIES + 1):
        if sustains(rate_rps := min(rate_rps, limit_rps)):
            found = found._replace(good_rps=rate_rps)
        else:
            found = found._replace(bad_rps=rate_rps)
        good_rps, bad_rps = found
        if bad_rps <= good_rps * STRIDE * 1.01 or good_rps == limit_rps:
            break
        if good_rps and bad_rps < math.inf:
            rate_rps = math.sqrt(good_rps * bad_rps)
        else:
            rate_rps = good_rps * STRIDE**tries if good_rps else bad_rps / STRIDE**tries
    return found
