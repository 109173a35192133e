"""Runs one suspect request at a time, so that a crash during its try can be blamed on it."""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Quarantine(Generic[T]):
    """Holds a worker's suspects in order of arrival. Only the first of them is in the engine.

    Each method returns the runs to hand to the engine now. The line is no longer than the number of
    streams that the gateways have open.
    """

    def __init__(self) -> None:
        self._line: list[T] = []

    def __len__(self) -> int:
        return len(self._line)

    def enter(self, run: T) -> list[T]:
        self._line.append(run)
        return [run] if len(self._line) == 1 else []

    def leave(self, leaves: Callable[[T], bool]) -> list[T]:
        """Lets go of the runs that have been cleared or aborted."""
        first_leaves = bool(self._line) and leaves(self._line[0])
        self._line = [run for run in self._line if not leaves(run)]
        return self._line[:1] if first_leaves else []
