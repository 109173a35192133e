"""Paceline on a perfect network: the real `Admission` over simulated workers.

Nothing fails here, so a gateway has nothing to decide. `tests/scheduler/faults/` adds both.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from scheduler.admission.core import Admission
from scheduler.admission.fleet.lag import Lag
from scheduler.admission.queue.bounds import QueueLimits
from scheduler.messages import Refusal, Report, Ticket, Usage, Voicing
from scheduler.simulation.endless import EndlessRun
from scheduler.simulation.events import Events
from scheduler.simulation.job import Job
from scheduler.simulation.judging.scoring import Judge
from scheduler.simulation.replica import PacedReplica
from scheduler.simulation.sessions import SessionWorkload
from scheduler.simulation.worker import SimulatedWorker
from scheduler.simulation.workload import MAX_TOKENS, REPORT_DELAY_MS, Profile, Workload
from scheduler.targets import Targets
from scheduler.tuning import TUNING, Tuning


@dataclass(frozen=True)
class Paceline:
    """Paceline with its defaults, unless admission is given other constants."""

    tuning: Tuning = TUNING

    def __str__(self) -> str:
        return "defaults"

    def run(
        self,
        workload: Workload | SessionWorkload,
        fleet: Sequence[Profile],
        targets: Targets,
        score: Judge,
        seed: int,
    ) -> None:
        SimulatedCluster(workload, fleet, targets, score, seed, self.tuning).run()


def ticket_for(job: Job, gateway: str) -> Ticket:
    request = job.request
    return Ticket(
        id=job.id,
        gateway=gateway,
        prompt_tokens=request.prompt_tokens,
        max_tokens=MAX_TOKENS,
        priority=request.priority,
        tenant=request.tenant,
        prefix_keys=request.prefix_keys,
        cached_tokens=request.cached_tokens,
        service_class=job.service_class,
        best_effort=job.best_effort,
        adapter=request.adapter,
        session=request.session,
        patient=True,
    )


class SimulatedCluster:
    def __init__(
        self,
        workload: Workload | SessionWorkload,
        fleet: Sequence[Profile],
        targets: Targets,
        score: Judge,
        seed: int,
        tuning: Tuning = TUNING,
    ) -> None:
        self._score = score
        score.on_finish = self._finished
        self._events = events = Events(score.next_arrival_ms - 2 * REPORT_DELAY_MS)
        # Requests and tokens travel in no time here, under every policy, so there is no lag.
        self._admission = Admission(
            targets, QueueLimits(), 1, workload.span_tokens, Lag(0, 0), tuning=tuning
        )
        self._workers: dict[str, SimulatedWorker] = {}
        for number, profile in enumerate(fleet, seed * len(fleet)):
            replica = PacedReplica(profile, workload.span_tokens, score, number, targets)
            worker = SimulatedWorker(f"replica-{number}", replica, events, self._send_report)
            self._workers[worker.id] = worker
        self._awaited: set[float] = set()
        self._await_arrival()
        events.after(0, self._tick)
        self._queued: dict[str, Job] = {}
        if endless := score.endless:
            endless.on_finish = lambda _: events.after(0, self._send_endless, endless)
            for _ in range(endless.job.concurrency * len(fleet)):
                events.at(0, self._send_endless, endless)

    def run(self) -> None:
        while not self._score.decided:
            self._events.step()

    def _await_arrival(self) -> None:
        if (when_ms := self._score.next_arrival_ms) < math.inf and when_ms not in self._awaited:
            self._awaited.add(when_ms)
            self._events.at(when_ms, self._arrive)

    def _arrive(self) -> None:
        self._awaited.remove(now_ms := self._events.now_ms)
        job = self._score.arrive(now_ms)
        self._await_arrival()
        self._submit(job)

    def _send_endless(self, endless: EndlessRun) -> None:
        self._submit(endless.next_request(self._events.now_ms))

    def _submit(self, job: Job) -> None:
        answer = self._admission.submit(ticket_for(job, "gateway"), self._events.now_ms)
        if isinstance(answer, Refusal):
            self._refuse(job, answer)
        else:
            self._queued[job.id] = job
        self._decide()

    def _refuse(self, job: Job, refusal: Refusal) -> None:
        wait_s = refusal.retry_after_s
        self._score.refuse(job, None if wait_s is None else self._events.now_ms + 1000 * wait_s)

    def _finished(self, job: Job) -> None:
        """A gateway reports output as it comes. Here that happens once, at the end."""
        usage = Usage(job.request.tenant, 1.0, job.best_effort, None, job.generated)
        self._admission.used([usage], self._events.now_ms)
        self._await_arrival()

    def _send_report(self, replica_id: str, report: Report) -> None:
        self._events.after(REPORT_DELAY_MS, self._on_report, replica_id, report)

    def _on_report(self, replica_id: str, report: Report) -> None:
        self._admission.report(replica_id, report, self._events.now_ms)
        self._decide()

    def _tick(self) -> None:
        self._score.expire(self._events.now_ms)
        self._decide()
        for replica_id, grant, _ in self._admission.renew_grants(self._events.now_ms):
            self._workers[replica_id].accept(grant)
        self._events.after(TUNING.admission_tick_ms, self._tick)

    def _decide(self) -> None:
        for decision in self._admission.decide(self._events.now_ms):
            assert not isinstance(decision, Voicing)
            job = self._queued.pop(decision.ticket_id)
            if isinstance(decision, Refusal):
                self._refuse(job, decision)
                continue
            worker = self._workers[decision.replica_id]
            if job.tokens + job.request.output_tokens > worker.replica.profile.kv_tokens:
                # A real engine would cut the answer short at its context limit.
                worker.replica.ranks[decision.rank].reporter.received(job.id)
                self._score.refuse(job)
            else:
                worker.start(job, decision, decision.rank)
