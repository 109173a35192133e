"""A simulated replica: one rank, or several that begin and end each step together."""

from collections.abc import Sequence
from typing import Generic, TypeVar

from scheduler.simulation.engine import SimulatedEngine
from scheduler.simulation.judging.scoring import Judge
from scheduler.simulation.paced import PacedEngine
from scheduler.simulation.workload import Profile
from scheduler.targets import Targets
from scheduler.worker.lockstep.pacer import Agreement, RankPacer

Engine = TypeVar("Engine", bound=SimulatedEngine, covariant=True)


class SimulatedReplica(Generic[Engine]):
    """Holds the ranks, and those of them that have anything to do in the current step."""

    def __init__(self, ranks: Sequence[Engine]) -> None:
        self.ranks = ranks
        self.profile = ranks[0].profile
        self.stepping: Sequence[Engine] = ()

    @property
    def has_requests(self) -> bool:
        return any(rank.requests for rank in self.ranks)

    def begin_step(self, now_ms: float) -> float:
        """Returns when the step will end."""
        self.stepping = busy = [rank for rank in self.ranks if rank.requests]
        shapes = [rank.fill_step(now_ms) for rank in busy]
        step_ms = self.ranks[0].true_ms(shapes) + max([rank.stall_ms for rank in busy])
        for rank in busy:
            rank.run_for(step_ms)
        return now_ms + step_ms

    def end_step(self) -> None:
        stepping, self.stepping = self.stepping, ()
        for rank in stepping:
            rank.end_step()


class PacedReplica(SimulatedReplica[PacedEngine]):
    def __init__(
        self, profile: Profile, span_tokens: int, score: Judge, seed: int, targets: Targets
    ) -> None:
        numbers = range(profile.ranks)
        super().__init__(
            [PacedEngine(profile, span_tokens, score, seed, targets, n) for n in numbers]
        )
        self._pacers = [r.pacer for r in self.ranks if isinstance(r.pacer, RankPacer)]
        if self._pacers:
            self._agree(0.0)  # The other ranks get what the first has calibrated.

    def begin_step(self, now_ms: float) -> float:
        if self._pacers:
            self._agree(now_ms)
        return super().begin_step(now_ms)

    def _agree(self, now_ms: float) -> None:
        turns = [
            pacer.turn(rank.survey() if rank.requests else None, now_ms)
            for rank, pacer in zip(self.ranks, self._pacers, strict=True)
        ]
        agreement = Agreement.of(turns)
        for pacer in self._pacers:
            pacer.follow(turns, agreement)
