"""Rule 9: which replica a request goes to, and whether it goes yet."""

from collections.abc import Sequence
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from scheduler.admission.ledger import Forecast, Replica
from scheduler.admission.queue import Waiter
from scheduler.worker.chunks import MAX_RESERVED_TOKENS, blocks_for
from scheduler.worker.urgency import SLACK_LENT

# A request stays in the queue until its replica can start it within this many steps. Any sooner
# would guess at a future that the next reports will show; any later could leave a step short.
HORIZON_STEPS = 3

# Costs are in deadlines missed. A prompt that will use the share u of the time that it has left
# counts u⁴: next to nothing while there is slack, and all of one at the deadline.
RISK_POWER = 4
# Making another prompt late also wastes the work that has gone into it.
BROKEN_DEADLINE_COST = 2
# One tenant may push another's prompt only this far towards its deadline.
RIVAL_SHARE = 0.8
# For each step that it fills. This favours a cached prefix and a fast, lightly used device.
STEP_COST = 0.01
# For each request already there, whose stream it would slow.
STREAM_COST = 0.0003

# The last of a replica's cache, slots and step time is kept for requests that can be on time.
ROOM_FOR_THE_LATE = 0.9

WEIGH_ALL_UP_TO = 8
LIGHTEST_WEIGHED = 3
BEST_CACHED_WEIGHED = 2


class Offer(NamedTuple):
    """What it would mean to place a request on one replica."""

    late: bool
    cost: float
    tie_break: int
    replica: Replica
    new_tokens: int
    work_ms: float
    blocks: int
    ready: bool
    """The replica can start it soon."""


def shortlist(
    replicas: Sequence[Replica], matches: Sequence[tuple[int, int]], turn: int
) -> Sequence[Replica]:
    """The replicas worth weighing: the lightest, the best cached, and one more in rotation."""
    if len(replicas) <= WEIGH_ALL_UP_TO:
        return replicas
    by_load = sorted(replicas, key=attrgetter("load_ms"))
    chosen, rest = by_load[:LIGHTEST_WEIGHED], by_load[LIGHTEST_WEIGHED:]
    if matches:
        holders = (replica for replica in rest if replica.bit & matches[0][1])
        chosen += islice(holders, BEST_CACHED_WEIGHED)
    return [*chosen, rest[turn % len(rest)]]


def offer(
    waiter: Waiter, replica: Replica, cached_tokens: int, now_ms: float, *, insist: bool = False
) -> Offer | None:
    """None if the replica has no room for the request, unless the caller insists."""
    ticket, report, forecast = waiter.ticket, replica.report, replica.forecast(now_ms)
    new_tokens, step_time = ticket.prompt_tokens - cached_tokens, report.step_time
    reserved_tokens = min(ticket.max_tokens, MAX_RESERVED_TOKENS) * report.reserve_ratio
    # A cached prefix may well be in use, and so free. If it is not, the worker holds back.
    blocks = blocks_for(new_tokens + reserved_tokens, report.block_size)
    stream_ms = step_time.decode_ms + step_time.context_token_ms * ticket.prompt_tokens
    fullness = max(
        1 - (forecast.free_blocks - blocks) / report.total_blocks,
        (forecast.requests + 1) / report.max_sequences,
        (forecast.decode_ms + stream_ms) / forecast.ceiling_ms,
    )
    if insist or not forecast.requests:
        fullness = 0
    if fullness > 1:
        return None

    work_ms = step_time.chunk_ms(cached_tokens, new_tokens)
    work_ms += step_time.encoder_token_ms * ticket.encoder_tokens
    takes_ms = work_ms / forecast.share
    starts_in_ms, harm, tightest = _make_way(forecast, waiter.due_ms, takes_ms, now_ms)
    if starts_in_ms > forecast.step_ms and replica.yields_to(ticket, now_ms):
        starts_in_ms = 0.0
    # It shares a step with other work, which is a full one only if there is that much.
    shared_ms = min(forecast.step_ms, forecast.decode_ms + forecast.work_ms + work_ms)
    done_in_ms, left_ms = starts_in_ms + takes_ms + shared_ms, waiter.due_ms - now_ms
    if late := done_in_ms > left_ms:
        if fullness > ROOM_FOR_THE_LATE and not ticket.resumed:
            return None
        starts_in_ms = _late_start_ms(forecast, waiter.due_ms, takes_ms, now_ms)
        # With no deadline to meet, what is left is to keep the replicas evenly loaded.
        # Under a relaxed gap their steps differ in length, and are no common measure.
        unit_ms = min(replica.gap_ms, (waiter.due_ms - waiter.arrived_ms) / 2)
        cost = (forecast.work_ms / forecast.share + takes_ms) / unit_ms * STEP_COST
    else:
        cost = (done_in_ms / left_ms) ** RISK_POWER + harm + takes_ms / forecast.step_ms * STEP_COST
    cost += forecast.requests * STREAM_COST
    ready = starts_in_ms <= HORIZON_STEPS * forecast.step_ms
    if ready and tightest > RIVAL_SHARE and not replica.yields_to(ticket, now_ms):
        # Making a prompt late is worth it only for a much smaller one, and never across tenants.
        worth_it = tightest < 1 or much_smaller(work_ms, forecast.largest_work_ms)
        ready = worth_it and not replica.serves_a_rival_of(ticket, now_ms)
    return Offer(late, cost, replica.bit, replica, new_tokens, work_ms, blocks, ready)


def much_smaller(size: float, other_size: float) -> bool:
    return 2 * size < other_size


def _make_way(
    forecast: Forecast, due_ms: float, takes_ms: float, now_ms: float
) -> tuple[float, float, float]:
    """When a new prompt would start, and what that does to the prompts that it overtakes.

    That is the risk that it adds, and the largest share of its time left that any would then use.
    """
    starts_in_ms = harm = tightest = 0.0
    for other_due_ms, done_in_ms in forecast.on_time:
        if other_due_ms <= due_ms:
            starts_in_ms = done_in_ms
        elif (left_ms := other_due_ms - now_ms) > 0:
            before, after = done_in_ms / left_ms, (done_in_ms + takes_ms) / left_ms
            harm += after**RISK_POWER - before**RISK_POWER if after < 1 else BROKEN_DEADLINE_COST
            tightest = max(tightest, after)
    return starts_in_ms, harm, tightest


def _late_start_ms(forecast: Forecast, due_ms: float, takes_ms: float, now_ms: float) -> float:
    """When a late prompt would start. It follows the rest, unless they have time to lend."""
    starts_in_ms = sum([ms for other_due_ms, ms in forecast.late if other_due_ms <= due_ms])
    if forecast.on_time:
        slack_ms = min([due - now_ms - done_in_ms for due, done_in_ms in forecast.on_time])
        if starts_in_ms + takes_ms > SLACK_LENT * slack_ms:
            starts_in_ms += forecast.on_time[-1][1]
    return starts_in_ms
