"""Orders a change of a model's weights, in which Serve replaces gateways and workers all at once.

A gateway uses only workers with its own weights, so a stream ends on the weights that it began
with. Two rules keep every gateway supplied:

1. A new gateway takes no client until it has as many replicas as the old gateways still have.
2. The last replica of some weights serves on for as long as a gateway that is being replaced has
   those weights.

Speakers follow both rules too, counted apart from the replicas.
"""

from collections.abc import Collection
from typing import NamedTuple


class Member(NamedTuple):
    weights: str
    stopping: bool


def may_take_over(weights: str | None, gateways: set[str], replicas: Collection[Member]) -> bool:
    """`gateways` are the weights that they have. None is for one that could load none."""
    staying = [replica.weights for replica in replicas if not replica.stopping]
    return sum(w == weights for w in staying) >= sum(w in gateways - {weights} for w in staying)


def must_stay(
    weights: str, gateways: set[str], replicas: Collection[Member], gateways_changing: bool
) -> bool:
    """For a replica that is stopping. New gateways are `changing` before they have joined."""
    is_last = Member(weights, stopping=False) not in replicas
    return is_last and weights in gateways and (gateways_changing or len(gateways) > 1)
