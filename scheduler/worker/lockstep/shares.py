"""Shares one step out among ranks that run it together.

A step takes the slowest rank's own time, plus the experts' time for the tokens of all. So a token
is cheapest on a rank that has less to do than the slowest. In order:

1. Every stream gets its token, and each rank with a prompt gets the least chunk.
2. Each rank gets the prefill that keeps its prompts on time, if that fits.
3. The ranks with the least to do get more, evenly, until the step is full.
4. Best-effort streams, and then best-effort prompts, fill what is left in the same way.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from scheduler.step_budget import headroom, least_prefill_ms, step_limit_ms
from scheduler.step_time import StepShape, StepTime
from scheduler.tuning import TUNING

# Halvings in the search for how much own time each rank may have. They leave under 0.1 ms.
HALVINGS = 12


class Want(NamedTuple):
    """Tokens that a rank could add to the step, and what they would cost it alone."""

    tokens: int = 0
    token_ms: float = 0.0
    """The first one's own time."""
    pair_ms: float = 0.0
    """How much more each further one takes."""

    def own_ms(self, tokens: int) -> float:
        return tokens * (self.token_ms + self.pair_ms * tokens / 2)

    def within(self, own_ms: float) -> int:
        if own_ms <= 0 or not self.tokens:
            return 0
        root = math.sqrt(self.token_ms**2 + 2 * self.pair_ms * own_ms)
        return min(int(2 * own_ms / max(self.token_ms + root, 1e-9)), self.tokens)

    def after(self, tokens: int) -> "Want":
        return Want(self.tokens - tokens, self.token_ms + self.pair_ms * tokens, self.pair_ms)


class Ask(NamedTuple):
    """What one rank has for a step."""

    streams: StepShape = StepShape()
    """Its decodes with a latency target, and any encoder run that its next chunk begins with."""
    gap_ms: float = math.inf
    prompts: Want = Want()
    needed_tokens: int = 0
    """The prefill that it needs in each step for its prompts to be on time."""
    priority: int = 0
    overdue: bool = False
    best_effort_streams: Want = Want()
    best_effort_prompts: Want = Want()


class Limits(NamedTuple):
    """What the ranks have learned of their device, and the longest steps that targets allow."""

    step_time: StepTime
    step_error: float
    trusted_tokens: int
    idle_step_ms: float
    best_effort_step_ms: float


class Share(NamedTuple):
    """What a rank may add to its streams. The time is as if it were alone, without the bend."""

    tokens: int = 0
    ms: float = 0.0


class _Step:
    """Holds a step as it fills: each rank's own time, and the tokens that it has been given."""

    def __init__(self, asks: Sequence[Ask], step_time: StepTime) -> None:
        self._step_time = step_time
        self.streams = streams = step_time.together([ask.streams for ask in asks])
        self._shared = StepShape(0, streams.decodes, draft_tokens=streams.draft_tokens)
        self._before_ms = [step_time.own_ms(ask.streams) for ask in asks]
        self._own_ms = [*self._before_ms]
        self.tokens = [0] * len(asks)

    def shares(self) -> list[Share]:
        # The time of a part of one more token keeps rounding from cutting a chunk short.
        token_ms = self._step_time.shared_token_ms
        return [
            Share(tokens, after_ms - before_ms + token_ms * (tokens + 0.5))
            for tokens, before_ms, after_ms in zip(
                self.tokens, self._before_ms, self._own_ms, strict=True
            )
        ]

    def ms_with(self, tokens: int, own_ms: float) -> float:
        """With this many more tokens in all, and this own time on some rank."""
        tokens += sum(self.tokens)
        shared = self._shared._replace(
            prefill_tokens=tokens, other_tokens=tokens + self._shared.tokens
        )
        return self._step_time.step_ms(shared) + max(own_ms, *self._own_ms)

    def has_room(self, rank: int, want: Want, tokens: int, limit: Share) -> bool:
        step_ms = self.ms_with(tokens, self._own_ms[rank] + want.own_ms(tokens))
        return step_ms <= limit.ms and sum(self.tokens) + tokens <= limit.tokens

    def give(self, rank: int, want: Want, tokens: int) -> Want:
        """Returns what is still wanted."""
        self.tokens[rank] += tokens
        self._own_ms[rank] += want.own_ms(tokens)
        return want.after(tokens)

    def level(self, wants: Sequence[Want], limit: Share) -> list[Want]:
        """Raises the ranks' own times to one level, as high as the limit allows."""
        asking = [(want, ms) for want, ms in zip(wants, self._own_ms, strict=True) if want.tokens]
        if not asking:
            return [*wants]

        def fits(level_ms: float) -> bool:
            tokens = sum([want.within(level_ms - own_ms) for want, own_ms in asking])
            enough = sum(self.tokens) + tokens <= limit.tokens
            return enough and self.ms_with(tokens, level_ms) <= limit.ms

        low_ms, high_ms = 0.0, max([ms + want.own_ms(want.tokens + 1) for want, ms in asking])
        if fits(high_ms):
            low_ms = high_ms
        else:
            high_ms = min(high_ms, limit.ms)
            for _ in range(HALVINGS):
                middle_ms = (low_ms + high_ms) / 2
                low_ms, high_ms = (middle_ms, high_ms) if fits(middle_ms) else (low_ms, middle_ms)
        return [
            self.give(rank, want, want.within(low_ms - self._own_ms[rank]))
            for rank, want in enumerate(wants)
        ]


def step_limit(asks: Sequence[Ask], limits: Limits) -> Share:
    """The most prefill tokens, and the most time, that the whole step may have."""
    step_time, planned = limits.step_time, headroom(limits.step_error)
    if not (gaps_ms := [ask.gap_ms for ask in asks if ask.streams.decodes]):
        return Share(2**31, limits.idle_step_ms * planned)
    decode_ms = step_time.together_ms([ask.streams for ask in asks])
    return Share(limits.trusted_tokens, step_limit_ms(min(gaps_ms), decode_ms) * planned)


def share_out(asks: Sequence[Ask], limits: Limits) -> list[Share]:
    if not any(
        ask.prompts.tokens or ask.best_effort_streams.tokens or ask.best_effort_prompts.tokens
        for ask in asks
    ):
        return [Share()] * len(asks)
    step_time, limit = limits.step_time, step_limit(asks, limits)
    step, wants = _Step(asks, step_time), [ask.prompts for ask in asks]
    by_urgency = sorted(range(len(asks)), key=lambda n: (asks[n].priority, asks[n].needed_tokens))

    least_ms = least_prefill_ms(step_time, limit.ms)
    # Where even one stream leaves no time for prefill, waiting for streams to end would not help.
    hopeless = step.streams.decodes <= 1 or step_time.quiet_ms + least_ms > limit.ms
    for rank in by_urgency:
        want = wants[rank]
        least = min(max(want.within(least_ms), 1), TUNING.min_chunk_tokens, want.tokens)
        if hopeless or asks[rank].overdue or step.has_room(rank, want, least, limit):
            wants[rank] = step.give(rank, want, least)
    for rank in by_urgency:
        more = min(asks[rank].needed_tokens - step.tokens[rank], wants[rank].tokens)
        if more > 0 and step.has_room(rank, wants[rank], more, limit):
            wants[rank] = step.give(rank, wants[rank], more)
    wants = step.level(wants, limit)

    if not any(want.tokens for want in wants):
        planned_ms = limits.best_effort_step_ms * headroom(limits.step_error)
        limit = limit._replace(ms=min(limit.ms, planned_ms))
        wants = step.level([ask.best_effort_streams for ask in asks], limit)
        if not any(want.tokens for want in wants):
            step.level([ask.best_effort_prompts for ask in asks], limit)
    return step.shares()
