"""Keeps a rank in step with the others that share its experts.

While any rank has a request, each of them exchanges a turn and then runs the model exactly once,
on a dummy batch if need be. While none has, they exchange nothing, until one wakes the rest.
"""

from collections.abc import Iterator

from vllm.v1.engine.core import EngineCore

from actors.engine.core.meeting import Exchange
from actors.engine.core.scheduler import PacedScheduler
from scheduler.worker.calibration import Round
from scheduler.worker.lockstep.pacer import Agreement, RankPacer, Turn


class Lockstep:
    """Call `begin` before each of the engine's steps, and `end` after it."""

    def __init__(self, core: EngineCore, exchange: Exchange) -> None:
        self._core, self._exchange = core, exchange
        self._scheduler: PacedScheduler = core.scheduler
        assert isinstance(self._scheduler.pacer, RankPacer)
        self._pacer = self._scheduler.pacer
        self._wanted_step = -1
        """The last step for which some rank is known to be waiting."""
        self._must_run = False

    @property
    def is_awake(self) -> bool:
        return self._wanted_step >= self._pacer.steps

    def wake(self, step: int) -> None:
        self._wanted_step = max(self._wanted_step, step)

    def step_to_wake_for(self) -> int | None:
        """If the other ranks sleep and this one has a request, they must be told this number."""
        if self.is_awake or not self._scheduler.has_unfinished_requests():
            return None
        self.wake(self._pacer.steps)
        return self._pacer.steps

    def begin(self) -> None:
        self._must_run = False
        if self.is_awake:
            turn = self._pacer.turn(self._scheduler.survey(), self._scheduler.now_ms())
            turns = self._exchange(turn, Turn)
            self._pacer.follow(turns, agreement := Agreement.of(turns))
            if agreement.is_busy:
                self._must_run = True
                self.wake(self._pacer.steps)

    def end(self, executed: bool) -> None:
        if self._must_run and not executed:
            self._scheduler.clock.sat_out(self._core.model_executor.execute_dummy_batch() or ())

    def calibration(self, own_rounds: Iterator[Round]) -> Iterator[Round]:
        """The first rank's rounds, on every rank. Each must be run until the ranks sleep."""
        while True:
            own = None if self._pacer.rank else next(own_rounds, None)
            round_ = self._exchange(own, Round | None)[0]
            self._pacer.calibrating(round_)
            self.wake(self._pacer.steps)
            if round_ is None:
                self.begin()  # The others take what the first has learned.
                return
            yield round_
