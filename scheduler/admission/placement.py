"""Prices a request on each replica. The lowest `Offer` says where it goes, and whether yet."""

from collections.abc import Sequence
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from scheduler.admission.forecast import ReplicaForecast
from scheduler.admission.ledger import Replica
from scheduler.admission.prefix_index import Match
from scheduler.admission.queue import Waiter
from scheduler.messages import Report, Ticket
from scheduler.reservation import blocks_for, reserved_tokens
from scheduler.tuning import TUNING


class Offer(NamedTuple):
    """What it would mean to place a request on one replica. Offers sort from best to worst."""

    late: bool
    cost: float
    """In deadlines missed."""
    tie_break: int
    replica: Replica
    new_tokens: int
    work_ms: float
    blocks: int
    ready: bool
    """The replica can start it soon, and without undue harm to others."""


class _Timing(NamedTuple):
    late: bool
    cost: float
    starts_in_ms: float
    tightest: float


def shortlist(replicas: Sequence[Replica], matches: list[Match], turn: int) -> Sequence[Replica]:
    """The replicas worth weighing: the lightest, the best cached, and one more in rotation."""
    if len(replicas) <= TUNING.weigh_all_up_to:
        return replicas
    by_load = sorted(replicas, key=attrgetter("load_ms"))
    chosen, rest = by_load[: TUNING.lightest_weighed], by_load[TUNING.lightest_weighed :]
    if matches:
        holders = (replica for replica in rest if replica.bit & matches[0].holders)
        chosen += islice(holders, TUNING.best_cached_weighed)
    return [*chosen, rest[turn % len(rest)]]


def offer(
    waiter: Waiter, replica: Replica, cached_tokens: int, now_ms: float, *, insist: bool = False
) -> Offer | None:
    """None if the replica has no room for the request, unless the caller insists."""
    ticket, report, forecast = waiter.ticket, replica.report, replica.forecast(now_ms)
    new_tokens = ticket.prompt_tokens - cached_tokens
    # A cached prefix is taken to cost no blocks. Where it does, the worker makes the prompt wait.
    output_tokens = reserved_tokens(report.reserve_ratio, ticket.max_tokens)
    if layout := report.kv_layout:
        blocks = layout.blocks_to_place(ticket.prompt_tokens, cached_tokens, output_tokens)
    else:
        blocks = blocks_for(new_tokens + output_tokens, report.block_size)
    fullness = 0 if insist or not forecast.requests else _fullness(ticket, blocks, report, forecast)
    if fullness > 1:
        return None

    work_ms = report.step_time.chunk_ms(cached_tokens, new_tokens)
    work_ms += report.step_time.encoder_token_ms * ticket.encoder_tokens
    late, cost, starts_in_ms, tightest = _timing(waiter, replica, forecast, work_ms, now_ms)
    if late and fullness > TUNING.room_for_the_late and not ticket.resumed:
        return None
    cost += forecast.requests * TUNING.stream_cost + fullness**4 * TUNING.pressure_cost
    if replica.cleared_for not in (None, ticket.id):
        cost += TUNING.clearing_cost
    ready = starts_in_ms <= TUNING.horizon_steps * forecast.step_ms and (
        tightest <= TUNING.rival_share or _may_squeeze(ticket, replica, work_ms, tightest, now_ms)
    )
    return Offer(late, cost, replica.bit, replica, new_tokens, work_ms, blocks, ready)


def much_smaller(size: float, other_size: float) -> bool:
    return 2 * size < other_size


def _fullness(ticket: Ticket, blocks: int, report: Report, forecast: ReplicaForecast) -> float:
    """The share of its scarcest resource that the replica would use with this request added."""
    decode_ms = forecast.decode_ms + report.step_time.stream_ms(ticket.prompt_tokens)
    return max(
        1 - (forecast.free_blocks - blocks) / report.total_blocks,
        (forecast.requests + 1) / report.max_sequences,
        decode_ms / forecast.ceiling_ms,
    )


def _timing(
    waiter: Waiter, replica: Replica, forecast: ReplicaForecast, work_ms: float, now_ms: float
) -> _Timing:
    """Whether the prompt would meet its deadline here, and at what cost to itself and others."""
    takes_ms, step_ms = work_ms / forecast.share, forecast.step_ms
    starts_in_ms, harm, tightest = forecast.effect_on_backlog(waiter.due_ms, takes_ms, now_ms)
    if starts_in_ms > step_ms and replica.yields_to(waiter.ticket, now_ms):
        starts_in_ms = 0.0
    # Its last chunk shares a step with other work. That step is full only if there is enough work.
    last_step_ms = min(step_ms, forecast.beside_ms + forecast.work_ms + work_ms)
    done_in_ms, left_ms = starts_in_ms + takes_ms + last_step_ms, waiter.due_ms - now_ms
    if done_in_ms <= left_ms:
        risk = (done_in_ms / left_ms) ** TUNING.risk_power
        cost = risk + harm + takes_ms / step_ms * TUNING.step_cost
        return _Timing(False, cost, starts_in_ms, tightest)

    # With no deadline left to meet, the aim is to keep the replicas evenly loaded. Their own steps
    # may differ in length under a relaxed gap, so the backlog is counted in a common unit.
    unit_ms = min(replica.gap_ms, (waiter.due_ms - waiter.arrived_ms) / 2)
    cost = (forecast.work_ms / forecast.share + takes_ms) / unit_ms * TUNING.step_cost
    return _Timing(True, cost, forecast.late_start_ms(waiter.due_ms, takes_ms, now_ms), tightest)


def _may_squeeze(
    ticket: Ticket, replica: Replica, work_ms: float, tightest: float, now_ms: float
) -> bool:
    """Whether a request may push another prompt close to its deadline, or past it."""
    if replica.yields_to(ticket, now_ms):
        return True
    # Only a much smaller prompt may make another late, and never one of a different tenant.
    worth_it = tightest < 1 or much_smaller(work_ms, replica.forecast(now_ms).largest_work_ms)
    return worth_it and not replica.serves_a_rival_of(ticket, now_ms)
