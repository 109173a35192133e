"""Keeps waiters out of line while all the replicas that they can use are reserved for others."""

from collections import OrderedDict
from itertools import islice

from sortedcontainers import SortedKeyList

from scheduler.admission.queue import Waiter

# The sum of the bits of the replicas that its waiters can use, and their tenant.
Label = tuple[int, str]


class Shelves:
    """Gives its waiters back a few at a time, so that a review costs the same however many wait."""

    def __init__(self) -> None:
        self._shelves: OrderedDict[Label, SortedKeyList] = OrderedDict()
        self._labels: dict[Waiter, Label] = {}

    def add(self, waiter: Waiter, replica_bits: int) -> None:
        label = self._labels[waiter] = replica_bits, waiter.ticket.tenant
        if label not in self._shelves:
            self._shelves[label] = SortedKeyList(key=_order)
        self._shelves[label].add(waiter)

    def discard(self, waiter: Waiter) -> None:
        if label := self._labels.pop(waiter, None):
            self._shelves[label].remove(waiter)
            if not self._shelves[label]:
                del self._shelves[label]

    def take(self, count: int) -> list[Waiter]:
        """The first `count` waiters from each of `count` shelves. The shelves take turns."""
        taken: list[Waiter] = []
        for label in list(islice(self._shelves, count)):
            self._shelves.move_to_end(label)
            taken += self._shelves[label][:count]
        for waiter in taken:
            self.discard(waiter)
        return taken


def _order(waiter: Waiter) -> tuple[bool, int, int]:
    return not waiter.ticket.resumed, waiter.ticket.priority, waiter.number
