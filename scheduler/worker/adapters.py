"""Which LoRA adapters a worker keeps loaded, and what it has learned of a load's time."""

from collections import Counter
from collections.abc import Collection, Iterable

from scheduler.messages import AdapterLoad

# Until a load has been timed.
GUESSED_LOAD_MS = 10.0


class AdapterCache:
    """Holds the loaded adapters, from the least to the most recently started."""

    def __init__(self, slots: int, capacity: int) -> None:
        """`slots` of them can run in one step, and `capacity`, which is no less, can be loaded."""
        self.slots = slots
        self.loads = 0
        self._capacity = capacity
        self._loaded: dict[int, None] = {}
        self._load_ms: float | None = None

    def use(self, adapter: int) -> bool:
        """Whether it is loaded."""
        if found := adapter in self._loaded:
            self._loaded[adapter] = self._loaded.pop(adapter)
        return found

    def make_room(self, needed: Collection[int]) -> int | None:
        """The adapter to unload before a load, if one must go. It is never a `needed` one."""
        if len(self._loaded) < self._capacity:
            return None
        victim = next(adapter for adapter in self._loaded if adapter not in needed)
        del self._loaded[victim]
        return victim

    def loaded(self, adapter: int, took_ms: float) -> None:
        """`took_ms` is what it has held a step up, and leaves out the read beside the steps."""
        self.loads += 1
        self._loaded[adapter] = None
        self._load_ms = (took_ms + (self._load_ms or took_ms)) / 2

    def report(self, in_use: Iterable[int]) -> AdapterLoad:
        """`in_use` has the adapter of each request."""
        requests = Counter(filter(None, in_use))
        busiest = sorted(requests, key=lambda adapter: (-requests[adapter], adapter))
        return AdapterLoad(self.slots, busiest, [*self._loaded], self._load_ms or GUESSED_LOAD_MS)
