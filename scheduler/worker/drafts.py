"""How many tokens to draft for each stream, under speculative decoding.

Drafts make streams faster than the gap target asks, so they get only the time that is left over:
the gap comes first, then the prompts' deadlines.
"""

from collections.abc import Iterable, Sequence

from scheduler.step_time import StepShape, StepTime
from scheduler.tuning import TUNING
from scheduler.worker.chunks import Decodes, Prefill


def longest_draft(
    lengths: Iterable[int],
    step_time: StepTime,
    decodes: Decodes,
    limit_ms: float,
    backlog: Sequence[Prefill],
    now_ms: float,
) -> int:
    """The longest of `lengths` that a step of at most `limit_ms` has time for, or else 0."""
    streams, context_tokens = decodes.requests, decodes.context_tokens
    spare_ms = limit_ms - step_time.beside_prefill_ms(streams, context_tokens)
    prefill_ms = min(
        _share_needed(backlog, step_time, now_ms) * limit_ms,
        (1 - TUNING.cheap_draft_share) * spare_ms,
    )

    def fits(length: int) -> bool:
        drafts = streams * length
        # A prompt may arrive before these drafts are verified, and it is owed the least chunk.
        least_step = StepShape(
            TUNING.min_chunk_tokens, streams, context_tokens, draft_tokens=drafts
        )
        return limit_ms >= max(
            step_time.decode_step_ms(streams, context_tokens, drafts),
            step_time.step_ms(least_step),
            step_time.beside_prefill_ms(streams, context_tokens, drafts) + prefill_ms,
        )

    return max(filter(fits, lengths), default=0)


def _share_needed(backlog: Sequence[Prefill], step_time: StepTime, now_ms: float) -> float:
    """The share of each step that prefill needs, for every prompt to be comfortably on time."""
    share = work_ms = 0.0
    for prompt in sorted(backlog, key=lambda prompt: prompt.due_ms):
        work_ms += step_time.chunk_ms(prompt.computed_tokens, prompt.remaining_tokens)
        left_ms = TUNING.draft_deadline_share * (prompt.due_ms - now_ms)
        # A stream that was preempted or moved is in the middle of a gap, whatever its deadline.
        if work_ms >= left_ms or prompt.generated_tokens:
            return 1.0
        share = max(share, work_ms / left_ms)
    return share
