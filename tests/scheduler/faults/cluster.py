"""Runs a workload through gateways, admission and workers, while faults strike at random.

Invariants are checked at every step, and again once all is quiet. A failure replays from its seed.
"""

import itertools
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from scheduler.admission.fleet.lag import Lag
from scheduler.admission.queue.bounds import QueueLimits
from scheduler.gateway.streams import Loss, State, Stream
from scheduler.simulation.events import Events
from scheduler.simulation.judging.scoring import Score
from scheduler.simulation.replica import PacedReplica
from scheduler.simulation.workload import Profile, Workload
from scheduler.targets import ServiceClass, Targets
from tests.scheduler.faults import invariants
from tests.scheduler.faults.admission import SimulatedAdmission
from tests.scheduler.faults.clients import Client
from tests.scheduler.faults.gateway import SimulatedGateway
from tests.scheduler.faults.network import LINK_TIMEOUT_MS, Network
from tests.scheduler.faults.queue_invariants import CheckedAdmission
from tests.scheduler.faults.worker import MortalWorker

# A workload may use this class, and `flex`.
TARGETS = Targets(classes={"agent": ServiceClass(gap_ms=120, ttft_ms=3000)})
GATEWAYS = 3
RESTART_MS = 2000.0
# How long a lost node, or a blocked link, stays that way.
OUTAGE_MS = 20_000.0
SETTLE_MS = OUTAGE_MS + 8000.0
GIVE_UP_MS = 600_000.0
PATROL_MS = 250.0
# A stream may be sent to a few silent workers in turn, and waits out a timeout for each.
LONGEST_NEEDLESS_WAIT_MS = 6 * LINK_TIMEOUT_MS

KINDS = (
    *("kill_worker", "crash_engine", "stop_worker", "lose_node"),
    *("block_link", "kill_admission", "kill_gateway"),
)


@dataclass(frozen=True)
class Faults:
    kinds: Sequence[str] = KINDS
    """The methods of `FaultyCluster` to choose from."""
    every_ms: float = 700.0
    """The mean time between faults, for as long as requests arrive."""
    harmful_share: float = 0.005
    """The share of requests that crash every engine that computes them."""


class FaultyCluster:
    def __init__(
        self, workload: Workload, fleet: Sequence[Profile], faults: Faults, seed: int
    ) -> None:
        self.struck: Counter[str] = Counter()
        self._workload = workload
        self._fleet = fleet
        self._faults = faults
        self._chance = chance = random.Random(seed)
        self._events = events = Events(workload.requests[0].arrival_ms - 1000)
        self._network = Network(events, chance)
        self._numbers = itertools.count(1)
        self._score = Score(workload, fleet, TARGETS)
        self._needless_waits_ms: dict[Stream[Client], float] = {}
        self._last_arrival_ms = workload.requests[-1].arrival_ms
        self.clients = [Client(j, chance.random() < faults.harmful_share) for j in self._score.jobs]
        self._workers: dict[str, MortalWorker] = {}
        self._start_admission()
        self._gateways = [self._new_gateway() for _ in range(GATEWAYS)]
        for profile in fleet:
            self._start_worker(profile)
        for client in self.clients:
            events.at(client.job.request.arrival_ms, self._arrive, client)
        events.at(workload.requests[0].arrival_ms, self._strike)
        self._patrol()

    def run(self) -> None:
        events = self._events
        for client in self.clients:
            while client.waiting:
                events.step()
                in_time = events.now_ms < self._last_arrival_ms + GIVE_UP_MS
                invariants.require(in_time, "all requests end")
            invariants.check_client(client)
        quiet_ms = max(events.now_ms, self._last_arrival_ms) + SETTLE_MS
        while events.now_ms < quiet_ms:
            self._admission.unreliable = False
            events.step()
        replicas = {worker.id: worker.replica for worker in self._living()}
        invariants.require(
            not any(len(g.failover) for g in self._gateways), "gateways keep nothing"
        )
        invariants.require(not any(w.quarantine for w in self._living()), "quarantines empty")
        invariants.check_at_rest(self._admission.core, replicas, self._workload, events.now_ms)

    # The faults

    def kill_worker(self) -> None:
        for worker in self._some_workers(1):
            self._network.kill(worker)
            self._replace(worker, RESTART_MS)

    def crash_engine(self) -> None:
        for worker in self._some_workers(1):
            self._leave(worker)

    def hang_rank(self) -> None:
        for worker in self._some_workers(1):
            worker.hung = True

    def stop_worker(self) -> None:
        for worker in self._some_workers(1):
            self._leave(worker, Loss.STOPPED)

    def lose_node(self) -> None:
        """Two workers go silent, the second about when the first one's streams reach it."""
        for order, worker in enumerate(self._some_workers(2)):
            delay_ms = order * self._chance.uniform(0, 1.5 * LINK_TIMEOUT_MS)
            self._events.after(delay_ms, self._go_silent, worker)

    def block_link(self) -> None:
        """One direction fails between two processes, while each still reaches all the others."""
        gateway, admission = self._chance.choice(self._gateways).id, self._admission.id
        for worker in self._some_workers(1):
            pairs = [(gateway, worker.id)] * 3 + [(gateway, admission), (worker.id, admission)]
            sender, receiver = self._chance.sample(self._chance.choice(pairs), 2)
            self._network.block(sender, receiver, OUTAGE_MS)

    def kill_admission(self) -> None:
        if self._admission.alive:
            self._network.kill(self._admission)
            self._events.after(RESTART_MS, self._start_admission)

    def kill_gateway(self) -> None:
        index = self._chance.randrange(GATEWAYS)
        self._network.kill(self._gateways[index])
        for stream in self._gateways[index].failover:
            stream.request.disconnected = True
        self._gateways[index] = self._new_gateway()

    def _strike(self) -> None:
        if self._faults.kinds and self._events.now_ms < self._last_arrival_ms:
            kind = self._chance.choice(self._faults.kinds)
            self.struck[kind] += 1
            getattr(self, kind)()
            self._events.after(self._chance.expovariate(1 / self._faults.every_ms), self._strike)

    def _go_silent(self, worker: MortalWorker) -> None:
        if worker.alive:
            self._network.kill(worker, silently=True)
            self._replace(worker, OUTAGE_MS)

    def _leave(self, worker: MortalWorker, loss: Loss = Loss.CRASHED) -> None:
        worker.leave(loss)
        self._replace(worker, RESTART_MS)

    # The processes

    def _arrive(self, client: Client) -> None:
        self._chance.choice(self._gateways).open(client)

    def _start_admission(self) -> None:
        epoch, span_tokens = next(self._numbers), self._workload.span_tokens
        core = CheckedAdmission(TARGETS, QueueLimits(), epoch, span_tokens, Lag())
        self._admission = SimulatedAdmission(core, self._network)

    def _new_gateway(self) -> SimulatedGateway:
        name = f"gateway-{next(self._numbers)}"
        return SimulatedGateway(
            name, self._network, lambda: self._admission, self._workers, self._fleet
        )

    def _start_worker(self, profile: Profile) -> None:
        name, seed = f"replica-{next(self._numbers)}", self._chance.getrandbits(32)
        replica = PacedReplica(profile, self._workload.span_tokens, self._score, seed, TARGETS)
        self._workers[name] = MortalWorker(
            name, replica, self._network, lambda: self._admission, on_crash=self._leave
        )

    def _replace(self, worker: MortalWorker, after_ms: float) -> None:
        self._events.after(after_ms, self._start_worker, worker.replica.profile)

    def _living(self) -> list[MortalWorker]:
        return [worker for worker in self._workers.values() if worker.alive]

    def _some_workers(self, most: int) -> list[MortalWorker]:
        return self._chance.sample(living := self._living(), min(most, len(living)))

    def _patrol(self) -> None:
        """Checks that no stream which lost its worker is kept from a replica that has room."""
        before, self._needless_waits_ms = self._needless_waits_ms, {}
        for gateway in self._gateways:
            healthy = [worker for worker in self._living() if self._linked(worker, gateway)]
            idle = [worker for worker in healthy if not worker.replica.has_requests]
            left_over = [worker for worker in idle if not self._is_awaited(worker)]
            for stream in gateway.failover:
                unplaced = stream.state in (State.QUEUED, State.SENT, State.RESTING)
                if stream.moved and unplaced and (stream.delivered or not stream.suspect):
                    spare = left_over if stream.ticket.best_effort else idle
                    room = any(worker.holds(stream.length) for worker in spare)
                    # A resting stream is not even asking, so any healthy replica might have room.
                    needless = room or (bool(healthy) and stream.state is State.RESTING)
                    self._needless_waits_ms[stream] = before.get(stream, 0) + needless * PATROL_MS
        longest_ms = max(self._needless_waits_ms.values(), default=0)
        prompt = longest_ms <= LONGEST_NEEDLESS_WAIT_MS
        invariants.require(prompt, "a stream resumes as soon as a healthy replica has room")
        self._events.after(PATROL_MS, self._patrol)

    def _is_awaited(self, worker: MortalWorker) -> bool:
        """Whether a request with a latency target is queued that this worker could serve."""
        return any(
            stream.state is State.QUEUED and not stream.ticket.best_effort
            for gateway in self._gateways
            if self._linked(worker, gateway)
            for stream in gateway.failover
        )

    def _linked(self, worker: MortalWorker, gateway: SimulatedGateway) -> bool:
        pairs = itertools.combinations((worker.id, gateway.id, self._admission.id), 2)
        return self._admission.alive and all(self._network.joins(*pair) for pair in pairs)
