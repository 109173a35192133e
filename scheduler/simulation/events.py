"""Simulated time, which jumps from each event to the next."""

import heapq
import itertools
from collections.abc import Callable
from typing import Any


class Events:
    """Holds the calls that are yet to happen. Those for one instant happen in the order made."""

    def __init__(self, now_ms: float) -> None:
        self.now_ms = now_ms
        self._heap: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = itertools.count()

    def at(self, when_ms: float, handler: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._heap, (when_ms, next(self._order), handler, arguments))

    def after(self, delay_ms: float, handler: Callable[..., None], *arguments: Any) -> None:
        self.at(self.now_ms + delay_ms, handler, *arguments)

    def step(self) -> None:
        self.now_ms, _, handler, arguments = heapq.heappop(self._heap)
        handler(*arguments)
