"""A gateway's links to the other actors."""

from actors.links.link import Endpoint, Link
from actors.messages import Roster, WorkerJoined


class Peers:
    def __init__(self, endpoint: Endpoint, model: str) -> None:
        self.model = model
        self.workers: dict[str, WorkerJoined] = {}
        """Those that run this gateway's model and take new requests, as last heard."""
        self.everyone: list[str] = []
        self._endpoint = endpoint
        self._links: dict[str, Link] = {}

    def update(self, roster: Roster) -> None:
        """Links outlive the roster: a new admission actor may not have heard from everyone yet."""
        self.workers = {w.address: w for w in roster.workers if w.engine.model == self.model}
        self.everyone = roster.everyone
        self.connect()

    def connect(self) -> None:
        for address in self.workers:
            self.link(address)

    def link(self, address: str) -> Link:
        if address not in self._links:
            self._links[address] = self._endpoint.connect(address)
        return self._links[address]

    def lost(self, link: Link) -> None:
        if self._links.get(link.peer) is link:
            del self._links[link.peer]

    def reachable(self) -> list[Link]:
        links = (self._links.get(address) for address in self.workers)
        return [link for link in links if link is not None and link.established]
