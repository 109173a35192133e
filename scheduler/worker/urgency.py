"""The order in which a worker serves its prompts."""

import heapq
import itertools
from collections.abc import Iterable, Iterator, Sequence

from scheduler.step_time import StepTime
from scheduler.tuning import TUNING
from scheduler.worker.chunks import Prefill


def by_urgency(
    prefills: Sequence[Prefill], step_time: StepTime, prefill_share: float, now_ms: float
) -> list[Prefill]:
    """Interrupted streams first, then by priority, then so that most meet their deadlines."""

    def rank(prompt: Prefill) -> tuple[bool, int]:
        return not prompt.generated_tokens, prompt.priority

    def duration_ms(prompt: Prefill) -> float:
        return step_time.chunk_ms(prompt.computed_tokens, prompt.remaining_tokens) / prefill_share

    ordered: list[Prefill] = []
    for _, group in itertools.groupby(sorted(prefills, key=lambda p: (rank(p), p.due_ms)), rank):
        equals = list(group)
        durations_ms = [duration_ms(prompt) for prompt in equals]
        ordered += _most_on_time(equals, durations_ms, now_ms)
        now_ms += sum(durations_ms)
    return ordered


def _most_on_time(by_due: list[Prefill], durations_ms: list[float], now_ms: float) -> list[Prefill]:
    """Earliest deadline first, with those that must be late kept out of the others' way."""
    late = set(_must_be_late((p.due_ms for p in by_due), durations_ms, now_ms))
    if not late:
        return by_due
    on_time, slack_ms = [], float("inf")
    for index, prompt in enumerate(by_due):
        if index not in late:
            on_time.append(prompt)
            now_ms += durations_ms[index]
            slack_ms = min(slack_ms, prompt.due_ms - now_ms)
    ahead, behind, lent_ms = [], [], TUNING.slack_lent * slack_ms
    for index in sorted(late):
        if durations_ms[index] <= lent_ms:
            lent_ms -= durations_ms[index]
            ahead.append(by_due[index])
        else:
            behind.append(by_due[index])
    return ahead + on_time + behind


def _must_be_late(
    dues_ms: Iterable[float], durations_ms: Sequence[float], now_ms: float
) -> Iterator[int]:
    """The fewest prompts to give up on so that the rest are on time (Moore and Hodgson)."""
    longest_first: list[tuple[float, int]] = []
    for index, due_ms in enumerate(dues_ms):
        heapq.heappush(longest_first, (-durations_ms[index], index))
        now_ms += durations_ms[index]
        if now_ms > due_ms:
            _, longest = heapq.heappop(longest_first)
            now_ms -= durations_ms[longest]
            yield longest
