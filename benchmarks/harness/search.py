"""Finds a running server's capacity in few tries, since each takes over two minutes."""

import math
from collections.abc import Callable
from typing import NamedTuple

# A search ends with a rate that passed and one that failed, at most this far apart. It must be
# well under the lead that two such searches are to measure.
RESOLUTION = 1.03
FIRST_STRIDE = RESOLUTION**2
MOST_TRIES = 10


class Bracket(NamedTuple):
    good_rps: float = 0.0
    """The highest rate that was sustained."""
    bad_rps: float = math.inf
    """The lowest that was not."""

    @property
    def is_capacity(self) -> bool:
        return self.bad_rps <= self.good_rps * RESOLUTION * 1.001


def bracket(sustains: Callable[[float], bool], guess_rps: float) -> Bracket:
    """Rates on either side of the capacity, or the nearest that the tries reach.

    It has no upper limit. A limit that is worked out from a learned profile may be too low, and a
    search that stopped there would report a capacity that the server had passed.
    """
    found, rate_rps, stride = Bracket(), guess_rps, FIRST_STRIDE
    for _ in range(MOST_TRIES):
        if sustains(rate_rps):
            found = found._replace(good_rps=rate_rps)
        else:
            found = found._replace(bad_rps=rate_rps)
        if found.is_capacity:
            break
        good_rps, bad_rps = found
        if good_rps and bad_rps < math.inf:
            rate_rps = math.sqrt(good_rps * bad_rps)
        else:
            rate_rps = good_rps * stride if good_rps else bad_rps / stride
            stride = min(stride**2, 2)
    return found
