"""A simulated worker's main loop: it takes requests and grants, steps its engine, and reports."""

from collections.abc import Callable

from scheduler.messages import Grant, Placement, Report
from scheduler.simulation.events import Events
from scheduler.simulation.job import Job
from scheduler.simulation.paced import PacedEngine
from scheduler.tuning import TUNING


class SimulatedWorker:
    def __init__(
        self, id: str, engine: PacedEngine, events: Events, send: Callable[[str, Report], None]
    ) -> None:
        self.id = id
        self.engine = engine
        self.alive = True
        self._events = events
        self._send = send
        events.after(0, self._heartbeat)

    def accept(self, grant: Grant) -> None:
        self.engine.pacer.accept(grant, self._events.now_ms)

    def start(self, job: Job, placement: Placement | None) -> None:
        engine, now_ms = self.engine, self._events.now_ms
        if placement is None:
            job.due_ms = engine.pacer.due_ms(job.tokens, now_ms, job.service_class)
        else:
            job.due_ms = now_ms + placement.due_in_ms
            job.hint = placement.hint
            self.accept(placement.grant)
        engine.reporter.received(job.id)
        engine.add(job)
        if not engine.stepping:
            self._begin_step()

    def report(self, snapshot: bool = False) -> None:
        self._send(self.id, self.engine.report(self._events.now_ms, snapshot))

    def _begin_step(self) -> None:
        engine = self.engine
        if engine.waiting or engine.prefilling:
            engine.reporter.news()
        engine.begin_step(self._events.now_ms)
        self._events.at(engine.step_ends_ms, self._on_step_end)

    def _end_step(self) -> None:
        requests = self.engine.requests
        self.engine.end_step()
        if self.engine.requests < requests:
            self.engine.reporter.news()

    def _on_step_end(self) -> None:
        if self.alive:
            self._end_step()
            idle = not self.engine.requests
            if self.engine.reporter.is_due(self._events.now_ms, idle=idle):
                self.report()
            if not idle:
                self._begin_step()

    def _heartbeat(self) -> None:
        if self.alive:
            if not self.engine.stepping:
                self.report()
            self._events.after(TUNING.idle_report_ms, self._heartbeat)
