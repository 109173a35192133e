"""A gateway's links to the workers and to the other gateways."""

from collections.abc import Callable

from actors.common.clock import now_ms
from actors.common.messages import Roster, WorkerJoined
from actors.links.link import Endpoint, Link

# A link to a dead worker closes at once. It is not made again more often than this.
RECONNECT_MS = 1000.0


class Peers:
    """Holds admission's latest roster, and at most one link to each actor."""

    def __init__(self, endpoint: Endpoint, model: str, answered: Callable[[Link], None]) -> None:
        self.model = model
        self.workers: dict[str, WorkerJoined] = {}
        """The workers that run this gateway's model and take new requests."""
        self.everyone: list[str] = []
        self._endpoint = endpoint
        self._answered = answered
        self._links: dict[str, Link] = {}
        self._reconnect_at_ms = 0.0

    def update(self, roster: Roster) -> None:
        """No link is closed here: a new admission actor may not have heard from everyone yet."""
        self.workers = {w.address: w for w in roster.workers if w.engine.model == self.model}
        self.everyone = roster.everyone
        self._reconnect_at_ms = 0.0
        self.connect()

    def connect(self) -> None:
        """Links to each worker that has no link."""
        if now_ms() >= self._reconnect_at_ms:
            self._reconnect_at_ms = now_ms() + RECONNECT_MS
            for address in self.workers:
                self.link(address)

    def link(self, address: str) -> Link:
        if address not in self._links:
            self._links[address] = self._endpoint.connect(address, self._answered)
        return self._links[address]

    def has(self, link: Link) -> bool:
        return self._links.get(link.peer) is link

    def forget(self, link: Link) -> bool:
        """Drops a closed link, and says whether it was one of these."""
        if mine := self.has(link):
            del self._links[link.peer]
        return mine
