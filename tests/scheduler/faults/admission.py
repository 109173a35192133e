"""The admission actor of a fault simulation, and the link that the other processes keep to it."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from scheduler.admission.core import Admission
from scheduler.messages import Grant, Placement, Refusal, Report, Ticket
from scheduler.tuning import TUNING
from tests.scheduler.faults.network import Network, Process, SimulatedLink

RETRY_MS = 200.0
# Real links neither lose nor repeat a message. Reports and grants are meant to survive that anyway.
LOST_SHARE = REPEATED_SHARE = 0.05
LATE_SHARE, LATEST_MS = 0.1, 1500.0


class TakesDecisions(Process, Protocol):
    def on_decision(self, decision: Placement | Refusal) -> None: ...

    def on_roster(self, lengths: Mapping[str, int]) -> None: ...


class TakesGrants(Process, Protocol):
    def accept(self, grant: Grant) -> None: ...


class SimulatedAdmission:
    id = "admission"

    def __init__(self, core: Admission, network: Network) -> None:
        self.core = core
        self.alive = True
        self.unreliable = True
        """Whether reports and grants are lost, repeated and reordered."""
        self._network = network
        self._gateways: dict[str, tuple[TakesDecisions, SimulatedLink]] = {}
        self._workers: dict[str, tuple[TakesGrants, SimulatedLink]] = {}
        self._tick()

    def gateway_joined(self, gateway: TakesDecisions, link: SimulatedLink) -> None:
        if gateway.id in self._gateways:
            self._gateways[gateway.id][1].close(self)
        self._gateways[gateway.id] = gateway, link
        self._announce()

    def worker_joined(self, worker: TakesGrants, link: SimulatedLink) -> None:
        if worker.id in self._workers:
            self._workers[worker.id][1].close(self)
        self._workers[worker.id] = worker, link

    def lost(self, link: SimulatedLink) -> None:
        peer = link.other_than(self).id
        if peer in self._gateways and self._gateways[peer][1] is link:
            del self._gateways[peer]
            self.core.drop_gateway(peer)
        elif peer in self._workers and self._workers[peer][1] is link:
            del self._workers[peer]
            self.core.remove_replica(peer)
            self._announce()

    def submit(self, ticket: Ticket) -> None:
        if isinstance(refusal := self.core.submit(ticket, self._network.events.now_ms), Refusal):
            self._send(refusal)
        self._decide()

    def report(self, worker_id: str, report: Report) -> None:
        self._unreliably(self._take_report, worker_id, report)

    def _take_report(self, worker_id: str, report: Report) -> None:
        if self.alive and worker_id in self._workers:
            if self.core.report(worker_id, report, self._network.events.now_ms):
                self._announce()
            self._decide()

    def _tick(self) -> None:
        if self.alive:
            self._decide()
            for worker_id, grant, _ in self.core.renew_grants(self._network.events.now_ms):
                worker, link = self._workers[worker_id]
                self._unreliably(link.send, worker, worker.accept, grant)
            self._network.events.after(TUNING.admission_tick_ms, self._tick)

    def _decide(self) -> None:
        for decision in self.core.decide(self._network.events.now_ms):
            self._send(decision)

    def _send(self, decision: Placement | Refusal) -> None:
        gateway, link = self._gateways[decision.gateway]
        link.send(gateway, gateway.on_decision, decision)

    def _announce(self) -> None:
        for gateway, link in self._gateways.values():
            link.send(gateway, gateway.on_roster, self.core.lengths())

    def _unreliably(self, handler: Callable[..., None], *arguments: Any) -> None:
        chance = self._network.chance.random if self.unreliable else lambda: 1.0
        for _ in range((chance() >= LOST_SHARE) + (chance() < REPEATED_SHARE)):
            late_ms = chance() * LATEST_MS if chance() < LATE_SHARE else 0.0
            self._network.events.after(late_ms, handler, *arguments)


class SimulatedAdmissionLink:
    """Holds a process's link to the current admission actor, and remakes it when it closes."""

    def __init__(
        self,
        owner: Process,
        network: Network,
        current: Callable[[], SimulatedAdmission],
        join: Callable[[SimulatedAdmission, SimulatedLink], None],
    ) -> None:
        self.link: SimulatedLink | None = None
        self._owner = owner
        self._network = network
        self._current = current
        self._join = join
        network.events.after(0, self._connect)

    def send(self, message: Callable[[SimulatedAdmission], None]) -> None:
        if self.link is not None:
            self.link.send(self._admission, message, self._admission)

    def lost(self, link: SimulatedLink) -> bool:
        """Says whether the link that has closed is this one."""
        if mine := link is self._latest:
            self.link = None
            self._network.events.after(RETRY_MS, self._connect)
        return mine

    def _connect(self) -> None:
        if self._owner.alive:
            self._admission = admission = self._current()
            self._latest = link = self._network.connect(self._owner, admission)
            link.send(admission, link.send, self._owner, self._answered)

    def _answered(self) -> None:
        self.link = self._latest
        self._join(self._admission, self._latest)
