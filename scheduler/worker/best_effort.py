"""Fills what is left of a step with best-effort work, and takes its room back for other requests.

A best-effort stream that gets no time sits the step out and keeps its blocks, which loses nothing.
It is preempted, and later recomputed, only when another request needs its blocks or its slot.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from scheduler.messages import BestEffortLoad
from scheduler.step_time import StepShape
from scheduler.tuning import TUNING
from scheduler.worker.chunks import Chunk, Decodes, Prefill, step_shape
from scheduler.worker.kv_space import Room, StepSpace
from scheduler.worker.pacer import Allowance, Pacer
from scheduler.worker.sharing import without_shared_work


class Work(NamedTuple):
    """Either the best-effort requests on a worker, or all its others."""

    decodes: Decodes
    """For best-effort work, `streams` has every stream, from the oldest to the newest."""
    prefills: Sequence[Prefill]


class Filling(NamedTuple):
    streams: int
    """How many of the best-effort streams decode, counting from the oldest."""
    chunks: list[Chunk]


def must_preempt(pacer: Pacer, timely: Work, best_effort_streams: int, room: Room) -> bool:
    """Whether the prompts with a deadline lack blocks or slots. Ask again after each preemption."""
    if not timely.prefills:
        return False
    left = _room_after(pacer, timely, room)
    # Any best-effort stream that stays may need a block in this very step.
    spoken_for = pacer.reserved_blocks(timely.decodes) + best_effort_streams
    lacks_slots = left.free_sequences < 0 or len(left.adapters) > left.adapter_slots
    return lacks_slots or left.free_blocks < spoken_for


def fill(
    pacer: Pacer,
    timely: Work,
    planned: Sequence[Chunk],
    best_effort: Work,
    room: Room,
    total_blocks: int,
    now_ms: float,
) -> Filling:
    """What to add to a step that has the `timely` decodes and the `planned` chunks."""
    step_time, shape = pacer.step_time, step_shape(timely.decodes, planned)
    limit_ms = pacer.best_effort_limit_ms(timely.decodes, now_ms)
    most_tokens, _ = pacer.budget(timely.decodes, now_ms)
    alone = not (shape.decodes or planned)

    streams = best_effort.decodes
    contexts = [0, *accumulate(length for length, _ in streams.streams)]
    drafts_each = -(-streams.draft_tokens // max(streams.requests, 1))
    engine_tokens = room.budget_tokens - shape.prefill_tokens

    def with_streams(count: int) -> StepShape:
        return shape._replace(
            decodes=shape.decodes + count,
            context_tokens=shape.context_tokens + contexts[count],
            draft_tokens=shape.draft_tokens + count * drafts_each,
        )

    most = min(streams.requests, engine_tokens // (1 + drafts_each))
    count = bisect_right(
        range(1, most + 1), limit_ms, key=lambda n: step_time.step_ms(with_streams(n))
    )
    if count < streams.requests:
        return Filling(max(count, alone), [])

    full = with_streams(count)
    allowance = Allowance(
        min(most_tokens - shape.prefill_tokens, engine_tokens - count * (1 + drafts_each)),
        limit_ms - step_time.line_ms(full),
        full.tokens,
    )
    everyone = timely.decodes.plus(streams)
    left = _room_after(pacer, timely, room)
    space = StepSpace(left, everyone, best_effort.prefills, pacer.reservations)
    space.empty &= not timely.prefills
    # Half of what admission leaves, so that a request which it has just placed can start.
    space.keep_free(int(TUNING.best_effort_spare_blocks * total_blocks / 2))
    # Those that were interrupted come first, while some of their blocks may still be cached.
    prompts = sorted(
        best_effort.prefills,
        key=lambda p: (not p.started, not p.generated_tokens, p.priority, p.due_ms),
    )
    return Filling(count, pacer.cut(prompts, allowance, space, must_advance=alone and not count))


def load_of(pacer: Pacer, best_effort: Work) -> BestEffortLoad | None:
    """What a report says of the best-effort requests."""
    streams, prompts = best_effort
    if not streams.requests and not prompts:
        return None
    reservations, chunk_ms = pacer.reservations, pacer.step_time.chunk_ms
    held_blocks = sum([reservations.held_at(length) for length, _ in streams.streams])
    return BestEffortLoad(
        running=streams.requests + len(prompts),
        context_tokens=streams.context_tokens + sum([prompt.tokens for prompt in prompts]),
        held_blocks=held_blocks + sum([p.held_blocks for p in prompts if p.started]),
        claimed_blocks=reservations.for_decodes(streams)
        + sum(map(reservations.to_finish, prompts)),
        backlog_ms=sum([chunk_ms(p.computed_tokens, p.remaining_tokens) for p in prompts]),
    )


def _room_after(pacer: Pacer, timely: Work, room: Room) -> Room:
    """What would be left once every prompt with a deadline has become a stream."""
    prompts = without_shared_work(timely.prefills, pacer.span_tokens, pacer.block_size)
    return room._replace(
        free_blocks=room.free_blocks - sum(map(pacer.reservations.to_finish, prompts)),
        free_sequences=room.free_sequences - sum([not prompt.started for prompt in prompts]),
        adapters=room.adapters.union([prompt.adapter for prompt in prompts if prompt.adapter]),
    )
