"""A gateway of a fault simulation: the real `Failover`, over simulated links."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from scheduler.gateway import streams
from scheduler.gateway.failover import Failover
from scheduler.gateway.groups import Group, Groups, Worker
from scheduler.gateway.jitter import JitterMeter
from scheduler.gateway.streams import Loss
from scheduler.messages import Placement, Quota, Refusal
from scheduler.simulation.cluster import ticket_for
from scheduler.simulation.workload import Profile
from scheduler.tuning import TUNING
from tests.scheduler.faults.admission import SimulatedAdmission, SimulatedAdmissionLink
from tests.scheduler.faults.clients import Client
from tests.scheduler.faults.invariants import require
from tests.scheduler.faults.network import Network, SimulatedLink
from tests.scheduler.faults.worker import MortalWorker, Try

FAILOVER_MS = 300_000.0
# Every request pays from this, and none is ever short of it.
QUOTA = Quota("key", 10**9)


def _group_of(profile: Profile) -> str:
    return f"{profile.name}-{profile.kv_tokens}"


class SimulatedGateway:
    def __init__(
        self,
        id: str,
        network: Network,
        admission: Callable[[], SimulatedAdmission],
        workers: Mapping[str, MortalWorker],
        fleet: Sequence[Profile],
    ) -> None:
        self.id = id
        self.alive = True
        groups = Groups(Group(_group_of(profile), None) for profile in fleet)
        self.failover: Failover[Client] = Failover(id, FAILOVER_MS, groups)
        self._network, self._events = network, network.events
        self._workers = workers
        self._serving: Sequence[str] = ()
        self._links: dict[str, SimulatedLink] = {}
        self._out_of_reach: set[str] = set()
        """Workers on the roster whose last link failed. It is kept to check `Failover` against."""
        self._jitter = JitterMeter()
        self._admission = SimulatedAdmissionLink(self, network, admission, self._join)
        self._tick()

    def open(self, client: Client) -> None:
        ticket = ticket_for(client.job, self.id)
        ticket = replace(ticket, quota=QUOTA, quota_tokens=ticket.prompt_tokens)
        self.failover.open(ticket, client, self._events.now_ms)
        self._act()

    def on_roster(self, lengths: Mapping[str, int]) -> None:
        serving = {
            worker: Worker(_group_of(self._workers[worker].replica.profile), length, length)
            for worker, length in lengths.items()
        }
        self._serving = list(serving)
        self._out_of_reach.intersection_update(serving)
        self.failover.roster(serving)
        self._act()

    def on_decision(self, decision: Placement | Refusal) -> None:
        if isinstance(decision, Refusal):
            self.failover.refused(decision)
        else:
            self.failover.placed(decision, self._events.now_ms)
        self._act()

    def on_began(self, run_id: str) -> None:
        self.failover.began(run_id)

    def on_output(self, worker: str, run_id: str, token: int, last: bool, sent_ms: float) -> None:
        self._jitter.observe(worker, sent_ms, self._events.now_ms)
        if stream := self.failover.output(run_id, [token], last):
            client = stream.request
            client.tokens.append(token)
            client.finished, client.fruitless_tries = last, 1
        self._act()

    def on_leaving(self, worker: str, loss: Loss) -> None:
        self.failover.worker_lost(worker, loss, self._events.now_ms)
        self._act()

    def lost(self, link: SimulatedLink) -> None:
        if self._admission.lost(link):
            self.failover.admission_lost()
        else:
            del self._links[worker := link.other_than(self).id]
            self._out_of_reach |= {worker}.intersection(self._serving)
            self.on_leaving(worker, Loss.SILENT)

    def _join(self, admission: SimulatedAdmission, link: SimulatedLink) -> None:
        link.send(admission, admission.gateway_joined, self, link)
        self.failover.admission_joined(self._events.now_ms)
        self._act()

    def _link(self, worker: MortalWorker) -> SimulatedLink:
        if worker.id not in self._links:
            link = self._links[worker.id] = self._network.connect(self, worker)
            link.send(worker, link.send, self, self._answered, worker.id)
        return self._links[worker.id]

    def _answered(self, worker: str) -> None:
        self._out_of_reach.discard(worker)
        self.failover.worker_answered(worker)
        self._act()

    def _tick(self) -> None:
        if self.alive:
            for worker in self._serving:
                self._link(self._workers[worker])
            self.failover.tick(self._events.now_ms)
            self._act()
            if (peak_ms := self._jitter.take_peak_ms(self._events.now_ms)) is not None:
                self._admission.send(lambda admission: admission.core.jittered(peak_ms))
            self._events.after(TUNING.gateway_tick_ms, self._tick)

    def _act(self) -> None:
        for decision in self.failover.take_decisions():
            self._carry_out(decision)

    def _carry_out(self, decision: streams.Decision[Client]) -> None:
        match decision:
            case streams.SubmitTicket(ticket):
                self._admission.send(lambda admission: admission.submit(ticket))
            case streams.CancelTicket(run_id):
                self._admission.send(lambda admission: admission.core.cancel(run_id))
            case streams.ReportCutOff(workers):
                self._admission.send(lambda admission: admission.core.cut_off(self.id, workers))
            case streams.ReportDebts(debts):
                self._admission.send(lambda to: to.core.quotas.recall(debts, self._events.now_ms))
            case streams.Pay(run_id, stream):
                tokens = stream.ticket.quota_tokens
                self._admission.send(
                    lambda to: to.core.quotas.spend(QUOTA, tokens, self._events.now_ms, run_id)
                )
            case streams.StartRun(worker_id, run_id, stream, delivered, suspect, placement):
                require(
                    worker_id not in self._out_of_reach, "no retry goes to a worker out of reach"
                )
                link = self._link(worker := self._workers[worker_id])
                require(worker.holds(stream.length), "a stream goes only to a worker that holds it")
                new = Try(run_id, stream.request, list(delivered), placement, self, link)
                link.send(worker, worker.run, new, suspect)
            case streams.AbortRun(worker_id, run_id):
                self._link(worker := self._workers[worker_id]).send(worker, worker.abort, run_id)
            case streams.ClearRun(worker_id, run_id):
                self._link(worker := self._workers[worker_id]).send(worker, worker.clear, run_id)
            case streams.EndInError(stream, cause):
                stream.request.error = cause
