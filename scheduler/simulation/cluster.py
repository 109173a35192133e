"""Paceline as a whole: the real `Admission` over paced workers, joined by messages."""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from scheduler.admission.bounds import QueueLimits
from scheduler.admission.core import Admission
from scheduler.admission.lag import Lag
from scheduler.messages import Placement, Refusal, Report, Ticket
from scheduler.simulation.paced import PacedEngine
from scheduler.simulation.scoring import Job, Score
from scheduler.simulation.workload import MAX_TOKENS, REPORT_DELAY_MS, Profile, Workload
from scheduler.targets import Targets

BUSY_REPORT_MS = 20.0
IDLE_REPORT_MS = 1000.0
GRANT_EVERY_MS = 100.0
DECIDE_EVERY_MS = 20.0


@dataclass(frozen=True)
class Paceline:
    """Paceline with its defaults."""

    def __str__(self) -> str:
        return "defaults"

    def run(
        self,
        workload: Workload,
        fleet: Sequence[Profile],
        targets: Targets,
        score: Score,
        seed: int,
    ) -> None:
        SimulatedCluster(workload, fleet, targets, score, seed).run()


@dataclass(eq=False)
class SimulatedWorker:
    id: str
    engine: PacedEngine
    reported_ms: float = -math.inf
    granted_ms: float = -math.inf
    alive: bool = True


class SimulatedCluster:
    def __init__(
        self,
        workload: Workload,
        fleet: Sequence[Profile],
        targets: Targets,
        score: Score,
        seed: int,
    ) -> None:
        self.score = score
        self.targets = targets
        self.span_tokens = workload.span_tokens
        self.admission = Admission(targets, QueueLimits(), 1, workload.span_tokens, Lag(0, 0))
        self.workers: dict[str, SimulatedWorker] = {}
        self.now_ms = workload.requests[0].arrival_ms - 2 * REPORT_DELAY_MS
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = itertools.count()
        self._seeds = itertools.count(seed * len(fleet))
        self._decided_ms = -math.inf
        for profile in fleet:
            self.start_worker(profile)
        self.at(score.jobs[0].request.arrival_ms, self._arrive, 0)
        self.at(self.now_ms, self._on_timer)

    def run(self) -> None:
        while not self.score.decided:
            self.step()

    def step(self) -> None:
        self.now_ms, _, handler, arguments = heapq.heappop(self._events)
        handler(*arguments)

    def at(self, when_ms: float, handler: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._events, (when_ms, next(self._order), handler, arguments))

    def send(self, delay_ms: float, handler: Callable[..., None], *arguments: Any) -> None:
        """A message to or from admission."""
        if delay_ms:
            self.at(self.now_ms + delay_ms, handler, *arguments)
        else:
            handler(*arguments)

    # Gateways

    def _arrive(self, index: int) -> None:
        jobs = self.score.jobs
        if index + 1 < len(jobs):
            self.at(jobs[index + 1].request.arrival_ms, self._arrive, index + 1)
        self.ask(jobs[index])

    def gateway_of(self, job: Job) -> str:
        return "gateway"

    def ask(self, job: Job) -> None:
        request = job.request
        ticket = Ticket(
            id=job.id,
            gateway=self.gateway_of(job),
            prompt_tokens=job.tokens,
            max_tokens=MAX_TOKENS,
            priority=request.priority,
            tenant=request.tenant,
            waited_ms=self.now_ms - (job.last_token_ms if job.generated else request.arrival_ms),
            prefix_keys=request.prefix_keys,
            resumed=job.generated > 0,
            cached_tokens=request.cached_tokens,
        )
        self.send(0, self._on_ticket, ticket)

    def on_decision(self, decision: Placement | Refusal) -> None:
        job = self.score.jobs[int(decision.ticket_id)]
        if isinstance(decision, Refusal):
            self.score.refuse(job)
            return
        worker = self.workers[decision.replica_id]
        engine = worker.engine
        engine.pacer.accept(decision.grant, self.now_ms)
        engine.reporter.received(job.id)
        if job.request.prompt_tokens + job.request.output_tokens > engine.profile.kv_tokens:
            # A real engine would cut the answer short at its context limit.
            self.score.refuse(job)
            return
        job.due_ms = self.now_ms + decision.due_in_ms
        engine.add(job)
        if not engine.stepping:
            self.begin_step(worker)

    # Admission

    def _on_ticket(self, ticket: Ticket) -> None:
        if refusal := self.admission.submit(ticket, self.now_ms):
            self.send(0, self.on_decision, refusal)
        self._decide()

    def _on_report(self, worker: SimulatedWorker, report: Report) -> None:
        if not worker.alive:
            return
        self.admission.report(worker.id, report, self.now_ms)
        if self.now_ms >= worker.granted_ms + GRANT_EVERY_MS:
            worker.granted_ms = self.now_ms
            grant = self.admission.grant(worker.id, self.now_ms)
            self.send(0, lambda: worker.engine.pacer.accept(grant, self.now_ms))
        self._decide()

    def _on_timer(self) -> None:
        if self.now_ms >= self._decided_ms + DECIDE_EVERY_MS:
            self._decide()
        self.at(self.now_ms + DECIDE_EVERY_MS, self._on_timer)

    def _decide(self) -> None:
        self._decided_ms = self.now_ms
        for decision in self.admission.decide(self.now_ms):
            self.send(0, self.on_decision, decision)

    # Workers

    def start_worker(self, profile: Profile) -> None:
        seed = next(self._seeds)
        engine = PacedEngine(profile, self.span_tokens, self.score, seed, self.targets)
        worker = self.workers[f"replica-{seed}"] = SimulatedWorker(f"replica-{seed}", engine)
        self._heartbeat(worker)

    def begin_step(self, worker: SimulatedWorker) -> None:
        worker.engine.begin_step(self.now_ms)
        self.at(worker.engine.step_ends_ms, self._end_step, worker)

    def _end_step(self, worker: SimulatedWorker) -> None:
        if not worker.alive:
            return
        worker.engine.end_step()
        busy = worker.engine.requests > 0
        if not busy or self.now_ms >= worker.reported_ms + BUSY_REPORT_MS:
            self._report(worker)
        if busy:
            self.begin_step(worker)

    def _heartbeat(self, worker: SimulatedWorker) -> None:
        if worker.alive:
            if not worker.engine.stepping:
                self._report(worker)
            self.at(self.now_ms + IDLE_REPORT_MS, self._heartbeat, worker)

    def _report(self, worker: SimulatedWorker) -> None:
        worker.reported_ms = self.now_ms
        self.send(REPORT_DELAY_MS, self._on_report, worker, worker.engine.report(self.now_ms))
