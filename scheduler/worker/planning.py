"""Plans one step. The engine and the simulator both call `plan_step`.

A step serves, in order: streams, prompts, best-effort streams, best-effort prompts. Best-effort
requests are first preempted, newest first, until the other prompts have their blocks and slots.
"""

from typing import NamedTuple, Protocol

from scheduler.worker import best_effort
from scheduler.worker.best_effort import Work
from scheduler.worker.chunks import Chunk
from scheduler.worker.kv_space import Room
from scheduler.worker.pacer import Pacer


class Survey(NamedTuple):
    """The requests that could run in a step, and the room that there is for prompts."""

    timely: Work
    best_effort: Work | None
    room: Room
    preemptible: bool = False
    """Whether any best-effort request holds blocks."""


class Batch(Protocol):
    """An engine's requests."""

    @property
    def total_blocks(self) -> int: ...

    def survey(self) -> Survey: ...

    def preempt_best_effort(self) -> bool:
        """Preempts the newest best-effort request, unless a step in flight holds its blocks."""


class Plan(NamedTuple):
    chunks: list[Chunk]
    best_effort_streams: int
    """How many of them decode, counting from the oldest. The rest sit the step out."""
    survey: Survey

    def wanted_blocks(self, pacer: Pacer) -> int:
        """The free blocks that it would take for every prompt to start, if any is left waiting."""
        planned = {chunk.id for chunk in self.chunks}
        both = [work for work in (self.survey.timely, self.survey.best_effort) if work]
        prompts = [prompt for work in both for prompt in work.prefills]
        if all(prompt.started or prompt.id in planned for prompt in prompts):
            return 0
        reserved = sum([pacer.reserved_blocks(work.decodes) for work in both])
        return reserved + sum(map(pacer.reservations.to_finish, prompts))


def plan_step(pacer: Pacer, batch: Batch, now_ms: float) -> Plan:
    timely, others, room, preemptible = survey = batch.survey()
    while (
        others
        and preemptible
        and best_effort.must_preempt(pacer, timely, others.decodes.requests, room)
    ):
        if not batch.preempt_best_effort():
            others = None  # Left out of this step, they can be preempted in a later one.
            break
        timely, others, room, preemptible = survey = batch.survey()
    chunks = pacer.plan(timely.decodes, room, timely.prefills, now_ms)
    if others is None:
        return Plan(chunks, 0, survey)
    more = best_effort.fill(pacer, timely, chunks, others, room, batch.total_blocks, now_ms)
    return Plan(chunks + more.chunks, more.streams, survey)
