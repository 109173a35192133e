"""Simulated links. Like real ones, they deliver in order until they close, and lose the rest."""

import random
from collections.abc import Callable
from typing import Any, Protocol

from scheduler.simulation.events import Events

# How long a link waits for a silent peer. It is shorter than the real 10 s, to fit more faults in.
LINK_TIMEOUT_MS = 1500.0
# An end hears that the other has closed or been killed at its next heartbeat, within this time.
HEARTBEAT_MS = 300.0
USUAL_DELAY_MS = 4.0
HELD_UP_SHARE, HELD_UP_MS = 0.005, 400.0


class Process(Protocol):
    id: str
    alive: bool

    def lost(self, link: "SimulatedLink") -> None: ...


class Network:
    """Holds the open links, and the directions in which messages do not get through."""

    def __init__(self, events: Events, chance: random.Random) -> None:
        self.events = events
        self.chance = chance
        self.links: dict[SimulatedLink, None] = {}
        self._blocked: list[tuple[str, str]] = []
        self._silent: set[str] = set()

    def connect(self, opener: Process, peer: Process) -> "SimulatedLink":
        link = SimulatedLink(self, opener, peer)
        if not self.joins(opener.id, peer.id):
            link.fail(LINK_TIMEOUT_MS)
        elif not peer.alive:
            link.fail(0)
        return link

    def joins(self, one: str, other: str) -> bool:
        return self.carries(one, other) and self.carries(other, one)

    def carries(self, sender: str, receiver: str) -> bool:
        return (sender, receiver) not in self._blocked and not {sender, receiver} & self._silent

    def kill(self, process: Process, *, silently: bool = False) -> None:
        """A killed process's sockets close. When its node is lost, its peers must time out."""
        process.alive = False
        if silently:
            self._silent.add(process.id)
        for link in list(self.links):
            if process in link.ends:
                link.fail(LINK_TIMEOUT_MS if silently else 0)

    def block(self, sender: str, receiver: str, duration_ms: float) -> None:
        """Drops what one process sends to another, but not what comes back."""
        self._blocked.append((sender, receiver))
        self.events.after(duration_ms, self._blocked.remove, (sender, receiver))
        for link in list(self.links):
            if {end.id for end in link.ends} == {sender, receiver}:
                link.fail(LINK_TIMEOUT_MS)

    def delay_ms(self) -> float:
        longest_ms = HELD_UP_MS if self.chance.random() < HELD_UP_SHARE else USUAL_DELAY_MS
        return self.chance.random() * longest_ms


class SimulatedLink:
    def __init__(self, network: Network, opener: Process, peer: Process) -> None:
        self.ends = opener, peer
        self._network = network
        self._open_ends = list(self.ends)
        self._arrives_ms = {opener.id: 0.0, peer.id: 0.0}
        self._broken_towards: set[str] = set()
        network.links[self] = None

    def other_than(self, end: Process) -> Process:
        return self.ends[end is self.ends[0]]

    def send(self, receiver: Process, handler: Callable[..., None], *arguments: Any) -> None:
        """A message is the call that its receiver makes when it arrives."""
        events = self._network.events
        if self.other_than(receiver) in self._open_ends:
            arrives_ms = max(
                events.now_ms + self._network.delay_ms(), self._arrives_ms[receiver.id]
            )
            self._arrives_ms[receiver.id] = arrives_ms
            events.at(arrives_ms, self._deliver, receiver, handler, arguments)

    def fail(self, after_ms: float) -> None:
        """Both ends will close, each when it notices."""
        self._network.links.pop(self, None)
        for end in self.ends:
            notices_ms = after_ms + self._network.chance.random() * HEARTBEAT_MS
            self._network.events.after(notices_ms, self.close, end)

    def close(self, end: Process) -> None:
        if end in self._open_ends:
            self._open_ends.remove(end)
            if end.alive:
                end.lost(self)

    def _deliver(self, receiver: Process, handler: Callable[..., None], arguments: Any) -> None:
        if not self._network.carries(self.other_than(receiver).id, receiver.id):
            self._broken_towards.add(receiver.id)
        if (
            receiver.alive
            and receiver in self._open_ends
            and receiver.id not in self._broken_towards
        ):
            handler(*arguments)
