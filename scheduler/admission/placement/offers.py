"""What it would cost to run a waiter on one rank, and whether it could start there now.

A cost has two terms: the deadlines that are expected to be missed, the waiter's own and its
session's among them, and a price on the milliseconds of device time that it takes, loads included.
"""

from collections.abc import Sequence
from typing import NamedTuple

from scheduler.admission.fleet.forecast import Forecast
from scheduler.admission.fleet.ledger import Rank, Reuse
from scheduler.admission.queue.shares import Waiter
from scheduler.messages import Ticket


class Ask(NamedTuple):
    """What a waiter brings to every rank that it is offered."""

    waiter: Waiter
    now_ms: float
    ms_price: float
    """What a millisecond of device time costs, in deadlines missed."""
    stream_ms: float
    """The device time that it is charged for each request that a rank has already."""
    context: range
    """The tokens that only its own session has used, and that some rank still has. To compute a
    prefix that others share is no waste, since it lets them spread over the fleet."""
    other_waiters: int


class Offer(NamedTuple):
    """Offers sort from best to worst. One that its waiter cannot take up yet becomes a hold."""

    loses_a_deadline: bool
    """It is late, or the work that it does over again is worth all of its deadlines."""
    cost: float
    tie_break: int
    late: bool
    waiter: Waiter
    rank: Rank
    new_tokens: int
    work_ms: float
    blocks: int
    has_room: bool
    """The rank has the blocks, the slots and the decode time, beside what is held there."""
    has_time: bool
    """Its prefill would start soon, and without undue harm to the prompts that it overtakes."""
    done_in_ms: float


def offer(ask: Ask, rank: Rank, reuse: Reuse, holds: Sequence[Offer]) -> Offer:
    """`holds` are those of the waiters before this one, on this rank."""
    waiter, now_ms, ms_price, stream_ms, context, other_waiters = ask
    ticket, tuning = waiter.ticket, rank.tuning
    forecast = rank.forecast_for(ticket, now_ms)
    blocks, work_ms = rank.needs(ticket, reuse)
    new_tokens = ticket.prompt_tokens - reuse.cached_tokens
    load_ms = reuse.host_tokens * rank.report.shape.load_token_ms
    step_ms, takes_ms = forecast.step_ms, work_ms / forecast.share
    if forecast.others.backlogs:
        takes_ms += forecast.rivals_ms(new_tokens) / forecast.share
    horizon_ms = tuning.horizon_steps * step_ms

    # Room comes free as streams end, and at least one of them has to.
    fullness, room_in_ms = _fullness(ticket, blocks, rank, forecast, holds), 0.0
    if fullness > 1:
        shortage = max(fullness - 1, 1 / max(forecast.requests, 1))
        room_in_ms = shortage * tuning.stream_steps * min(step_ms, forecast.decode_ms)
    # Time comes free as the prompts before it end, whether they are placed or held.
    held_ms = _held_ms(ask, work_ms, takes_ms, holds) if holds else 0.0
    backlog_ms, harm, tightest = forecast.effect_on_backlog(waiter.due_ms, takes_ms, now_ms)
    if outranks := forecast.work_ms > 0 and rank.yields_to(ticket, now_ms):
        backlog_ms = 0.0
    # Its last chunk shares a step with other work. That step is full only if there is enough work.
    last_step_ms = min(step_ms, forecast.beside_ms + forecast.work_ms + work_ms)
    done_in_ms = max(room_in_ms + load_ms, held_ms, backlog_ms) + takes_ms + last_step_ms

    left_ms = waiter.due_ms - now_ms
    misses = tuning.crowding_risk * min(fullness, 1) ** tuning.risk_power
    device_ms = takes_ms + load_ms + stream_ms * forecast.requests
    redone_ms = 0.0
    if context and (redone := range(max(context.start, reuse.cached_tokens), context.stop)):
        redone_ms = rank.report.step_time.chunk_ms(redone.start, len(redone))
        redone_ms *= tuning.redone_weight * (forecast.requests + other_waiters)
    device_ms += redone_ms
    if late := done_in_ms > left_ms:
        # It goes where there is least work, so that a batch of late requests ends evenly.
        device_ms += forecast.work_ms / forecast.share + held_ms
        if fullness > 1:
            # The longer that room has not come, the longer it is likely to take. So a turn waits
            # for the rank with its context until that has cost as much as moving would.
            device_ms += room_in_ms + now_ms - waiter.arrived_ms
        backlog_ms = 0.0 if outranks else forecast.late_start_ms(waiter.due_ms, takes_ms, now_ms)
    else:
        misses += (done_in_ms / left_ms) ** tuning.risk_power + harm
    later_turns = tuning.later_turns * waiter.is_a_turn
    if later_turns:
        uses = rank.usual_use, rank.seated_tokens / (rank.cache_tokens or 1)
        misses += later_turns * sum([min(use, 1) ** tuning.risk_power for use in uses])
    if ticket.adapter and rank.load_ms_for(ticket.adapter):
        misses += tuning.stall_risk * (1 + forecast.requests)

    has_time = waiter.insists or (
        not held_ms
        and backlog_ms <= horizon_ms
        and (
            tightest <= tuning.rival_share or outranks or _may_squeeze(ask, rank, work_ms, tightest)
        )
    )
    loses_a_deadline = late or ms_price * redone_ms > 1 + later_turns
    cost, has_room = misses + ms_price * device_ms, fullness <= 1
    return Offer(
        *(loses_a_deadline, cost, rank.bit, late, waiter, rank),
        *(new_tokens, work_ms, blocks, has_room, has_time, done_in_ms),
    )


def _fullness(
    ticket: Ticket, blocks: int, rank: Rank, forecast: Forecast, holds: Sequence[Offer]
) -> float:
    """The share of its scarcest resource that a rank would use, with this ticket and the holds.

    An empty rank takes any prompt that fits its cache, unless other ranks' streams fill the step.
    """
    if not (requests := forecast.requests + len(holds)):
        return forecast.decode_ms / forecast.ceiling_ms if forecast.others.requests else 0.0
    report = rank.report
    decode_ms = forecast.decode_ms + report.step_time.stream_ms(ticket.prompt_tokens)
    for hold in holds:
        blocks += hold.blocks
        decode_ms += report.step_time.stream_ms(hold.waiter.ticket.prompt_tokens)
    return max(
        1 - (forecast.free_blocks - blocks) / report.shape.total_blocks,
        (requests + 1) / report.shape.max_sequences,
        decode_ms / forecast.ceiling_ms,
        _adapter_fullness(ticket.adapter, rank, holds) if ticket.adapter else 0.0,
    )


def _adapter_fullness(adapter: int, rank: Rank, holds: Sequence[Offer]) -> float:
    """A hold on a slot takes it from the least busy adapter, which gets no more requests there."""
    in_use, held = rank.adapters_in_use, [hold.waiter.ticket.adapter for hold in holds]
    wanted = [*dict.fromkeys(filter(None, [*held, *in_use, adapter]))]
    keeps_its_slot = adapter in in_use and wanted.index(adapter) < rank.adapter_slots
    return 0.0 if keeps_its_slot else len(wanted) / rank.adapter_slots


def _held_ms(ask: Ask, work_ms: float, takes_ms: float, holds: Sequence[Offer]) -> float:
    """Until the holds on prefill time are done.

    A waiter that is on time may slip past one that is much larger, no more urgent, and stays well
    within its deadline.
    """
    waiter, held_ms = ask.waiter, 0.0
    for hold in holds:
        spare_ms = hold.rank.tuning.rival_share * (hold.waiter.due_ms - ask.now_ms)
        slips_past = (
            not waiter.late
            and _much_smaller(work_ms, hold.work_ms)
            and waiter.urgency == hold.waiter.urgency
            and hold.done_in_ms + takes_ms <= spare_ms
        )
        if not (hold.has_time or slips_past):
            held_ms = max(held_ms, hold.done_in_ms)
    return held_ms


def _may_squeeze(ask: Ask, rank: Rank, work_ms: float, tightest: float) -> bool:
    """Whether a waiter may push a placed prompt close to its deadline, or past it.

    Only a much smaller prompt may make another late, and never one of a different tenant.
    """
    largest_ms = rank.forecast(ask.now_ms).largest_work_ms
    worth_it = tightest < 1 or _much_smaller(work_ms, largest_ms)
    return worth_it and not rank.serves_a_rival_of(ask.waiter.ticket, ask.now_ms)


def _much_smaller(work_ms: float, other_ms: float) -> bool:
    return 2 * work_ms < other_ms
