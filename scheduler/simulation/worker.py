"""A simulated worker's main loop: it takes requests and grants, steps its ranks, and reports."""

from collections.abc import Callable

from scheduler.messages import Grant, Placement, Report
from scheduler.simulation.events import Events
from scheduler.simulation.job import Job
from scheduler.simulation.replica import PacedReplica
from scheduler.tuning import TUNING


class SimulatedWorker:
    def __init__(
        self, id: str, replica: PacedReplica, events: Events, send: Callable[[str, Report], None]
    ) -> None:
        self.id = id
        self.replica = replica
        self.alive = True
        self._events = events
        self._send = send
        events.after(0, self._heartbeat)

    def accept(self, grant: Grant) -> None:
        for rank in self.replica.ranks:
            rank.pacer.accept(grant, self._events.now_ms)

    def start(self, job: Job, placement: Placement | None, rank: int) -> None:
        engine, now_ms = self.replica.ranks[rank], self._events.now_ms
        if placement is None:
            job.due_ms = engine.pacer.due_ms(job.tokens, now_ms, job.service_class)
        else:
            job.due_ms = now_ms + placement.due_in_ms
            job.hint = placement.hint
            engine.pacer.accept(placement.grant, now_ms)
        engine.reporter.received(job.id)
        engine.add(job)
        if not self.replica.stepping:
            self._begin_step()

    def report(self, snapshot: bool = False) -> None:
        for rank in self.replica.ranks:
            self._send(self.id, rank.report(self._events.now_ms, snapshot))

    def _begin_step(self) -> None:
        for rank in self.replica.ranks:
            if rank.waiting or rank.prefilling:
                rank.reporter.news()
        self._events.at(self.replica.begin_step(self._events.now_ms), self._on_step_end)

    def _end_step(self) -> None:
        before = [(rank, rank.requests) for rank in self.replica.stepping]
        self.replica.end_step()
        for rank, requests in before:
            if rank.requests < requests:
                rank.reporter.news()

    def _on_step_end(self) -> None:
        if self.alive:
            self._end_step()
            now_ms, idle = self._events.now_ms, not self.replica.has_requests
            for rank in self.replica.ranks:
                if rank.reporter.is_due(now_ms, idle=idle):
                    self._send(self.id, rank.report(now_ms))
            if not idle:
                self._begin_step()

    def _heartbeat(self) -> None:
        if self.alive:
            if not self.replica.stepping:
                self.report()
            self._events.after(TUNING.idle_report_ms, self._heartbeat)
