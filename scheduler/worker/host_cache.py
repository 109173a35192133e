"""Decides what a replica's host cache keeps, and when to copy to it from the device.

A request that ends leaves a context: the keys of its cached blocks, from first to last. The device
reuses idle blocks in the order that they came free, so contexts are saved in that order too, just
before their blocks are needed. Until then a copy in the host cache is spare. When the host cache is
full it drops, in turn: what no context needs, spare copies, and the context that is expected back
last, from its end.
"""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from sortedcontainers import SortedDict

from scheduler.messages import SessionHint
from scheduler.prefix_keys import count_down
from scheduler.tuning import TUNING

K = TypeVar("K", bound=Hashable)

# Contexts that share a long prefix each list its keys. Past this many in all, the worst are let go.
MOST_LISTED_KEYS = 2_000_000


@dataclass(slots=True, eq=False, weakref_slot=True)
class Context(Generic[K]):
    keys: list[K]
    session: int = 0
    tokens: int = 0
    idle_tokens: int = 0
    """The part of the device's free blocks that it fills, and that must not be reused unsaved."""
    on_device: bool = True
    rank: tuple[float, int] | None = None
    """The lowest is evicted first. A context has none while its request runs."""


class HostCache(Generic[K]):
    """Holds the contexts, and which keys the host cache has. It moves no bytes itself."""

    def __init__(self, device_tokens: int, lazy: bool = True) -> None:
        """Unless `lazy`, the caller copies each block as it is computed, and no copy is spare."""
        self.unsaved_tokens = 0
        """Idle on the device, and either not copied yet or being copied."""
        self._lazy = lazy
        self._margin_tokens = TUNING.saved_share * device_tokens
        self._held: set[K] = set()
        self._users: Counter[K] = Counter()
        self._on_device: Counter[K] = Counter()
        self._unused: OrderedDict[K, None] = OrderedDict()
        self._spare: OrderedDict[K, None] = OrderedDict()
        self._running: dict[str, Context[K]] = {}
        self._unsaved: OrderedDict[Context[K], None] = OrderedDict()
        self._saving_tokens = self._listed_keys = 0
        self._ranked: SortedDict = SortedDict()
        self._latest: dict[int, Context[K]] = {}
        self._numbers = itertools.count()

    def is_running(self, request_id: str) -> bool:
        return request_id in self._running

    def returned(self, session: int, now_ms: float) -> None:
        """A session's next turn is waiting, so the room that is made for it must not be its own."""
        if (context := self._latest.get(session)) and context.rank:
            del self._ranked[context.rank]
            self._rank(context, now_ms)

    def began(self, request_id: str, keys: Iterable[K], session: int, cached_tokens: int) -> None:
        """A request has its cached prefix on the device. It replaces its session's last context."""
        self._running[request_id] = self._add(keys)
        if last := self._latest.get(session):
            self._forget(last)
            if last in self._unsaved:
                taken = max(last.idle_tokens - max(last.tokens - cached_tokens, 0), 0)
                last.idle_tokens -= taken
                self.unsaved_tokens -= taken
                if not last.idle_tokens:
                    del self._unsaved[last]

    def ended(
        self,
        request_id: str,
        keys: Iterable[K],
        hint: SessionHint,
        tokens: int,
        freed_tokens: int,
        now_ms: float,
    ) -> Context[K]:
        """A request has released its blocks, of which `freed_tokens` are now idle."""
        context = self._add(keys)
        if running := self._running.pop(request_id, None):
            self._forget(running)
        if context.keys:
            context.session, context.tokens = hint.session, tokens
            self._rank(context, now_ms - hint.pause_ms)
            if hint.session:
                self._latest[hint.session] = context
        if self._lazy and freed_tokens:
            context.idle_tokens = freed_tokens
            self.unsaved_tokens += freed_tokens
            self._unsaved[context] = None
        else:
            self._leave_device(context)
        while self._listed_keys > MOST_LISTED_KEYS and self._ranked:
            self._forget(self._ranked.peekitem(0)[1])
        return context

    def next_to_save(self, free_tokens: int, wanted: int) -> tuple[Context[K], list[K]] | None:
        """A context and those of its keys to copy now, if too few free blocks are safe to reuse.

        `wanted` tokens are what waiting prompts need. Call `saved` once the copy has ended.
        """
        safe_tokens = free_tokens - self.unsaved_tokens + self._saving_tokens
        if not self._unsaved or safe_tokens >= max(self._margin_tokens, wanted):
            return None
        context, _ = self._unsaved.popitem(last=False)
        self._leave_device(context)
        self._saving_tokens += context.idle_tokens
        missing = [k for k in context.keys if k not in self._held and k not in self._on_device]
        return context, missing

    def saved(self, context: Context[K]) -> None:
        self._saving_tokens -= context.idle_tokens
        self.unsaved_tokens -= context.idle_tokens

    def stored(self, key: K, request_id: str = "") -> None:
        """A key that a running request stores is part of its context, whether foreseen or not."""
        self._held.add(key)
        if key not in self._users and (context := self._running.get(request_id)):
            context.keys.append(key)
            self._listed_keys += 1
            self._users[key] = self._on_device[key] = 1
        if key not in self._users:
            self._unused[key] = None
        elif key in self._on_device:
            self._spare[key] = None

    def dropped(self, key: K) -> None:
        self._held.discard(key)
        self._unused.pop(key, None)
        self._spare.pop(key, None)

    def victims(self, wanted: int, size_of: Callable[[K], int]) -> list[K]:
        """The keys to drop for this much room. `size_of` gives 0 for one that cannot go now."""
        found: dict[K, None] = {}
        for key in self._worst_first():
            if key not in found and (size := size_of(key)):
                found[key] = None
                if (wanted := wanted - size) <= 0:
                    break
        return list(found)

    def _worst_first(self) -> Iterator[K]:
        yield from self._unused
        if self._lazy:
            yield from self._spare
        while self._ranked:
            _, context = self._ranked.peekitem(0)
            key = context.keys[-1]
            self._shorten(context, len(context.keys) - 1)
            if key in self._unused:
                yield key
        yield from self._spare

    def _rank(self, context: Context[K], worth: float) -> None:
        """The longer that a session has been away, the longer it is likely to stay away."""
        context.rank = worth, next(self._numbers)
        self._ranked[context.rank] = context

    def _add(self, keys: Iterable[K]) -> Context[K]:
        context = Context(list(keys))
        self._listed_keys += len(context.keys)
        self._users.update(context.keys)
        self._on_device.update(context.keys)
        for key in reversed(context.keys):
            if key in self._held:
                self._unused.pop(key, None)
                self._spare[key] = None
        return context

    def _leave_device(self, context: Context[K]) -> None:
        if context.on_device:
            context.on_device = False
            for key in count_down(self._on_device, context.keys):
                self._spare.pop(key, None)

    def _forget(self, context: Context[K]) -> None:
        self._shorten(context, 0)

    def _shorten(self, context: Context[K], length: int) -> None:
        cut = context.keys[length:]
        del context.keys[length:]
        self._listed_keys -= len(cut)
        for key in count_down(self._on_device, cut if context.on_device else ()):
            self._spare.pop(key, None)
        for key in reversed(count_down(self._users, cut)):
            if key in self._held:
                self._unused[key] = None
        if not length and context.rank:
            del self._ranked[context.rank]
            context.rank = None
            if self._latest.get(context.session) is context:
                del self._latest[context.session]
