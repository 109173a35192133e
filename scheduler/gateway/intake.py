"""The order in which a gateway reads its new requests, when it cannot read them all at once.

Each tenant's class has a line, and the lines take turns. A line goes oldest first until it falls
behind. Then it goes newest first, because in order of arrival every request would be late.
"""

from collections import OrderedDict, deque
from collections.abc import Hashable
from typing import Generic, TypeVar

from scheduler.tuning import TUNING

T = TypeVar("T")


class Intake(Generic[T]):
    """Holds the requests that have come and are not yet read. The gateway's limits bound it."""

    def __init__(self) -> None:
        self._lines: OrderedDict[Hashable, deque[tuple[float, T]]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._lines)

    def add(self, owner: Hashable, request: T, now_ms: float) -> None:
        self._lines.setdefault(owner, deque()).append((now_ms, request))

    def take(self, now_ms: float) -> tuple[T, bool]:
        """The next request, and whether it is still to be read. If not, it has waited too long."""
        owner, line = self._lines.popitem(last=False)
        waited_ms = now_ms - line[0][0]
        is_behind = TUNING.intake_behind_ms < waited_ms <= TUNING.intake_wait_ms
        _, request = line.pop() if is_behind else line.popleft()
        if line:
            self._lines[owner] = line
        return request, waited_ms <= TUNING.intake_wait_ms
