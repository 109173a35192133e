"""A rank's part in the pacer that it shares with the others of its replica.

Before each step the ranks exchange one `Turn` each. All then work out the same shares, and each
cuts its own chunks to fit its share. The first rank alone learns from the steps, and tells the
others what it has learned.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from scheduler.kv_layout import KVLayout
from scheduler.step_budget import best_effort_step_ms, idle_step_ms, prefill_share
from scheduler.step_time import StepShape, StepTime
from scheduler.targets import Targets
from scheduler.tuning import TUNING
from scheduler.worker.best_effort import Work
from scheduler.worker.calibration import Round
from scheduler.worker.chunks import Decodes, Prefill, step_shape
from scheduler.worker.kv_space import Room, StepSpace
from scheduler.worker.lockstep.shares import Ask, Limits, Share, Want, share_out, step_limit
from scheduler.worker.pacer import Allowance, Pacer
from scheduler.worker.planning import Survey
from scheduler.worker.urgency import by_urgency

# A step whose time has not come after this many more is forgotten.
UNTIMED_STEPS = 16


class Turn(NamedTuple):
    """What a rank tells the others before a step."""

    ask: Ask | None
    """None if it has no request."""
    last: StepShape
    """What it had in the step before."""
    timed: Sequence[tuple[int, float]]
    """(number, milliseconds) of each step of its own that has been timed since its last turn."""
    limits: Limits | None
    """Only the first rank gives these."""


class Agreement(NamedTuple):
    """What every rank makes of their turns."""

    limits: Limits
    shares: Sequence[Share]
    limit_ms: float
    streams: StepShape
    """Those of all the ranks."""
    is_busy: bool
    """Some rank has a request, so every rank must run this step."""

    @classmethod
    def of(cls, turns: Sequence[Turn]) -> "Agreement":
        limits, asks = turns[0].limits, [turn.ask or Ask() for turn in turns]
        assert limits is not None
        streams = limits.step_time.together([ask.streams for ask in asks])
        is_busy = any(turn.ask for turn in turns)
        return cls(limits, share_out(asks, limits), step_limit(asks, limits).ms, streams, is_busy)


class RankPacer(Pacer):
    """Holds its share of the coming step. For each step call `turn`, `follow` and then `ran`."""

    def __init__(
        self,
        rank: int,
        ranks: int,
        targets: Targets,
        chunk_size: int,
        block_size: int,
        kv_layout: KVLayout | None = None,
        span_tokens: int = 0,
    ) -> None:
        super().__init__(targets, chunk_size, block_size, kv_layout, span_tokens, ranks)
        self.rank = rank
        self.steps = 0
        """How many times the ranks have exchanged turns."""
        self._curve = self._line = self.timer.step_time
        self._share, self._streams, self._limit_ms = Share(), StepShape(), self.gap_ms
        self._last = StepShape()
        self._own_untimed: deque[tuple[int, StepShape]] = deque(maxlen=UNTIMED_STEPS)
        self._timed: list[tuple[int, float]] = []
        self._untimed: OrderedDict[int, StepShape] = OrderedDict()

    @property
    def step_time(self) -> StepTime:
        """The line alone. The bends depend on all ranks' tokens, so the shares allow for them."""
        if self._curve is not self.timer.step_time:
            self._curve = self.timer.step_time
            self._line = replace(self._curve, prefill_bends_ms=(), decode_bends_ms=())
        return self._line

    def calibrating(self, round_: Round | None) -> None:
        """For the other ranks, as the first goes through its `calibration`."""
        self._round = round_

    def turn(self, survey: Survey | None, now_ms: float) -> Turn:
        """`survey` is None if the rank has no request."""
        limits = None
        if not self.rank:
            timer, idle_ms = self.timer, idle_step_ms(self.targets, self.gap_ms)
            best_effort_ms = best_effort_step_ms(self.targets, timer.step_time)
            limits = Limits(
                timer.step_time, timer.error, timer.trusted(2**31), idle_ms, best_effort_ms
            )
        turn = Turn(survey and self._ask(survey, now_ms), self._last, self._timed, limits)
        self._last, self._timed = StepShape(), []
        return turn

    def follow(self, turns: Sequence[Turn], agreement: Agreement) -> None:
        limits, shares, self._limit_ms, self._streams, _ = agreement
        self._share = shares[self.rank]
        if self.rank:
            self.timer.step_time, self.timer.error = limits.step_time, limits.step_error
        else:
            self._learn(turns)
        self.steps += 1

    def ran(self, shape: StepShape) -> None:
        """What the rank has put in this step. `observe` will be given the same object."""
        self._last = shape
        self._own_untimed.append((self.steps, shape))

    def observe(self, shape: StepShape, elapsed_ms: float) -> None:
        self._timed += [(step, elapsed_ms) for step, own in self._own_untimed if own is shape]

    def budget(self, decodes: Decodes, now_ms: float) -> tuple[int, float]:
        return self._share if self._round is None else super().budget(decodes, now_ms)

    def best_effort_limit_ms(self, decodes: Decodes, now_ms: float) -> float:
        return self._beside_prefill_ms(decodes) + self._share.ms

    def _learn(self, turns: Sequence[Turn]) -> None:
        untimed, shapes = self._untimed, [turn.last for turn in turns]
        if any(map(any, shapes)):
            untimed[self.steps] = self.timer.step_time.together(shapes)
            if len(untimed) > UNTIMED_STEPS:
                untimed.popitem(last=False)
        # Each rank with a request times the step, and the longest time is the step's.
        for step, elapsed_ms in dict(sorted(pair for turn in turns for pair in turn.timed)).items():
            if shape := untimed.pop(step, None):
                self.timer.observe(shape, elapsed_ms)

    def _ask(self, survey: Survey, now_ms: float) -> Ask:
        (decodes, prefills), others, room, _ = survey
        gap_ms = self.gap_ms
        if self.grant is not None and now_ms < self._grant_ends_ms:
            gap_ms = min(gap_ms, self.grant.step_ms)
        ask = Ask(step_shape(decodes), gap_ms)
        if prefills:
            share = self._prefill_share(decodes)
            ordered = by_urgency(prefills, self.step_time, share, now_ms)
            first = ordered[0]
            encoded = sum(tokens for at, tokens in first.media if at <= first.computed_tokens)
            ask = ask._replace(
                streams=ask.streams._replace(encoder_tokens=encoded),
                prompts=self._want(ordered, decodes, room),
                needed_tokens=self._needed_tokens(ordered, share * self._limit_ms, now_ms),
                priority=first.priority,
                overdue=self._is_overdue(prefills, now_ms),
            )
        return self._with_best_effort(ask, decodes, others, room) if others else ask

    def _with_best_effort(self, ask: Ask, decodes: Decodes, work: Work, room: Room) -> Ask:
        streams, step_time = work.decodes, self.step_time
        # A stream's token costs more than one of prefill, and the shares count the rest as its own.
        own_ms = step_time.decode_ms - step_time.shared_token_ms
        own_ms += step_time.context_token_ms * streams.context_tokens / (streams.tokens or 1)
        return ask._replace(
            best_effort_streams=Want(streams.tokens, own_ms),
            best_effort_prompts=self._want(work.prefills, decodes.plus(streams), room),
        )

    def _want(self, prompts: Sequence[Prefill], decodes: Decodes, room: Room) -> Want:
        """As much of these prompts as the chunk size and the cache allow."""
        step_time, tokens = self.step_time, min(self.chunk_size, room.budget_tokens)
        space = StepSpace(room, decodes, prompts, self.reservations)
        if not (chunks := self.cut(prompts, Allowance(tokens, 1e9, 0), space)):
            return Want()
        token_ms = step_time.own_token_ms + step_time.pair_ms * chunks[0].start
        return Want(sum([chunk.tokens for chunk in chunks]), token_ms, step_time.pair_ms)

    def _needed_tokens(self, ordered: Sequence[Prefill], most_ms: float, now_ms: float) -> int:
        """For the prompts that could be on time with `most_ms` of each step."""
        work_ms = needed_ms = 0.0
        for prompt in ordered:
            work_ms += self.step_time.chunk_ms(prompt.computed_tokens, prompt.remaining_tokens)
            steps = math.floor((prompt.due_ms - now_ms) / self._limit_ms)
            if steps > 0 and work_ms <= steps * most_ms:
                needed_ms = max(needed_ms, work_ms / steps)
        needed_ms = min(TUNING.rank_need_margin * needed_ms, most_ms)
        return self.step_time.tokens_within(needed_ms, ordered[0].computed_tokens)

    def _decode_ms(self, decodes: Decodes) -> float:
        return self.timer.step_time.step_ms(self._streams)

    def _prefill_share(self, decodes: Decodes) -> float:
        beside_ms = self.step_time.line_ms(self._streams)
        return prefill_share(self._limit_ms - beside_ms, beside_ms)

    def _is_full(self, decodes: Decodes) -> bool:
        """If the step is, the rank has no share of it."""
        return False
