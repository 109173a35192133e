"""Which prefix keys a replica holds and where, kept as the changes that it has yet to report."""

from collections import Counter
from collections.abc import Collection, Iterable

from scheduler.messages import NO_CHANGES, PrefixChanges
from scheduler.prefix_keys import count_down


class KeyLog:
    """Holds a set of keys, and how it has changed since `take`. Repeats are harmless."""

    def __init__(self) -> None:
        self.held: set[int] = set()
        self._added: set[int] = set()
        self._removed: set[int] = set()

    def add(self, keys: Iterable[int]) -> None:
        new = set(keys) - self.held
        self.held |= new
        self._added |= new - self._removed
        self._removed -= new

    def remove(self, keys: Iterable[int]) -> None:
        gone = self.held.intersection(keys)
        self.held -= gone
        self._removed |= gone - self._added
        self._added -= gone

    def take(self, whole: bool) -> PrefixChanges:
        if not (whole or self._added or self._removed):
            return NO_CHANGES
        added, removed = list(self._added), list(self._removed)
        self._added.clear()
        self._removed.clear()
        return (
            PrefixChanges(list(self.held), whole=True) if whole else PrefixChanges(added, removed)
        )


class HeldKeys:
    """Holds a log for each of a report's three kinds of key."""

    def __init__(self, has_host_cache: bool) -> None:
        self.cached, self.on_device, self.in_use = KeyLog(), KeyLog(), KeyLog()
        self._has_host_cache = has_host_cache
        self._on_host: Counter[int] = Counter()
        self._users: Counter[int] = Counter()

    def computed(self, keys: Collection[int]) -> None:
        """These are on the device."""
        self.cached.add(keys)
        if self._has_host_cache:
            self.on_device.add(keys)

    def evicted(self, keys: Collection[int]) -> None:
        """These have left the device."""
        self.cached.remove([key for key in keys if key not in self._on_host])
        if self._has_host_cache:
            self.on_device.remove(keys)

    def stored(self, keys: Collection[int]) -> None:
        """The host cache has one more copy of each of these."""
        self._on_host.update(keys)
        self.cached.add(keys)

    def dropped(self, keys: Collection[int]) -> None:
        """The host cache has one copy less."""
        gone = count_down(self._on_host, keys)
        self.cached.remove([key for key in gone if key not in self.on_device.held])

    def arrived(self, prompt: Collection[int]) -> None:
        if prompt:
            self._users.update(keys := set(prompt))
            self.in_use.add(keys)

    def left(self, prompt: Collection[int]) -> None:
        if prompt:
            self.in_use.remove(count_down(self._users, set(prompt)))
