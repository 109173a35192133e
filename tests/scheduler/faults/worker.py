"""A worker of a fault simulation. It keeps its own copy of each request's output."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from actors.worker.watchdog import Watchdog
from scheduler.gateway.fallback import rank_for
from scheduler.gateway.streams import Loss
from scheduler.messages import Placement, Report
from scheduler.simulation.job import Job
from scheduler.simulation.replica import PacedReplica
from scheduler.simulation.worker import SimulatedWorker
from scheduler.worker.quarantine import Quarantine
from tests.scheduler.faults.admission import SimulatedAdmission, SimulatedAdmissionLink
from tests.scheduler.faults.clients import Client, next_token
from tests.scheduler.faults.invariants import check_step, require
from tests.scheduler.faults.network import HELD_UP_MS, Network, Process, SimulatedLink

# A gateway allows four tries without a token. It cannot count those whose link broke as they began.
MOST_TRIES = 8
STALL_S, WATCH_S = 3.0, 0.25


class TakesOutput(Process, Protocol):
    def on_began(self, run_id: str) -> None: ...

    def on_output(
        self, worker: str, run_id: str, token: int, last: bool, sent_ms: float
    ) -> None: ...

    def on_leaving(self, worker: str, loss: Loss) -> None: ...


@dataclass(eq=False)
class Try:
    id: str
    client: Client
    output: list[int]
    placement: Placement | None
    gateway: TakesOutput
    link: SimulatedLink
    rank: int = 0


class MortalWorker(SimulatedWorker):
    def __init__(
        self,
        id: str,
        replica: PacedReplica,
        network: Network,
        admission: Callable[[], SimulatedAdmission],
        on_crash: Callable[["MortalWorker"], None],
    ) -> None:
        super().__init__(id, replica, network.events, self._send_report)
        self.quarantine: Quarantine[Try] = Quarantine()
        self._network = network
        self._on_crash = on_crash
        self._admission = SimulatedAdmissionLink(self, network, admission, self._join)
        self._tries: dict[Job, Try] = {}
        self._gateways: dict[SimulatedLink, TakesOutput] = {}
        self._latest_grants = dict.fromkeys(replica.ranks, (0, 0))
        self.hung = False
        """One rank is stuck in its next step, and so every other waits for it there."""
        self._watchdogs = [Watchdog(STALL_S) for _ in replica.ranks]
        self._watch()

    def holds(self, tokens: int) -> bool:
        return tokens < self.replica.profile.kv_tokens

    def run(self, new: Try, suspect: bool) -> None:
        self._gateways[new.link] = new.gateway
        self._begin(self.quarantine.enter(new) if suspect else [new])

    def clear(self, run_id: str) -> None:
        self._begin(self.quarantine.leave(lambda held: held.id == run_id))

    def abort(self, run_id: str) -> None:
        self._drop(lambda held: held.id == run_id)

    def lost(self, link: SimulatedLink) -> None:
        if not self._admission.lost(link):
            self._gateways.pop(link, None)
            self._drop(lambda held: held.link is link)

    def leave(self, loss: Loss) -> None:
        """Tells the gateways, and exits once the message has had time to arrive."""
        self.alive = False
        for link, gateway in self._gateways.items():
            link.send(gateway, gateway.on_leaving, self.id, loss)
        self._events.after(HELD_UP_MS, self._network.kill, self)

    def _join(self, admission: SimulatedAdmission, link: SimulatedLink) -> None:
        link.send(admission, admission.worker_joined, self, link)
        self.report(snapshot=True)

    def _send_report(self, id: str, report: Report) -> None:
        self._watchdogs[report.rank].feed()
        self._admission.send(lambda admission: admission.report(id, report))

    def _begin(self, tries: Sequence[Try]) -> None:
        for new in tries:
            new.client.fruitless_tries += 1
            require(new.client.fruitless_tries <= MOST_TRIES, "a harmful request is given up")
            new.link.send(new.gateway, new.gateway.on_began, new.id)
            asked = new.client.job
            terms = asked.deadline_ms, asked.gap_ms, asked.best_effort, asked.service_class
            job = Job(new.id, asked.request, *terms, generated=len(new.output))
            self._tries[job] = new
            new.rank = rank_for(new.placement, [rank.requests for rank in self.replica.ranks])
            self.start(job, new.placement, new.rank)

    def _drop(self, unwanted: Callable[[Try], bool]) -> None:
        for job in [job for job, held in self._tries.items() if unwanted(held)]:
            rank = self.replica.ranks[self._tries.pop(job).rank]
            rank.abort(job)
            rank.reporter.news()
        self._begin(self.quarantine.leave(unwanted))

    def _begin_step(self) -> None:
        super()._begin_step()
        check_step(self.replica)
        for rank in self.replica.stepping:
            if grant := rank.pacer.grant:
                held, before = (grant.epoch, grant.sequence), self._latest_grants[rank]
                require(held >= before, "a worker never goes back to an older grant")
                self._latest_grants[rank] = held
        chunks = [chunk for rank in self.replica.stepping for chunk in rank.chunks]
        if any(self._tries[job].client.harmful for job, _ in chunks):
            self._on_crash(self)

    def _on_step_end(self) -> None:
        if not self.hung:
            super()._on_step_end()

    def _watch(self) -> None:
        if self.alive:
            if any(watchdog.stalled(WATCH_S) for watchdog in self._watchdogs):
                self._on_crash(self)
            self._events.after(1000 * WATCH_S, self._watch)

    def _end_step(self) -> None:
        sampled = []
        for rank in self.replica.stepping:
            sampled += rank.decoding
            sampled += [job for job, _ in rank.chunks if job.computed == job.tokens]
        super()._end_step()
        for job in sampled:
            held = self._tries.pop(job) if job.ended else self._tries[job]
            held.output.append(next_token(held.client.job, held.output))
            message = self.id, held.id, held.output[-1], job.ended, self._events.now_ms
            held.link.send(held.gateway, held.gateway.on_output, *message)
