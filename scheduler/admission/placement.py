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
    fullness: float = 0.0
    """The share of its scarcest resource that the replica would then use."""


class _Timing(NamedTuple):
    late: bool
    cost: float
    starts_in_ms: float
    tightest: float


def shortlist(
    replicas: Sequence[Replica],
    matches: list[Match],
    turn: int,
    tight_class: str | None = None,
    adapter: int = 0,
) -> Sequence[Replica]:
    """The replicas worth weighing: the lightest, the best cached, and one more in rotation.

    A request of a `tight_class` also gets the lightest of those that are already that tight, and
    one with an `adapter` the lightest that use it or have a slot free.
    """
    if len(replicas) <= TUNING.weigh_all_up_to:
        return replicas
    by_load = sorted(replicas, key=attrgetter("load_ms"))
    chosen, rest = by_load[: TUNING.lightest_weighed], by_load[TUNING.lightest_weighed :]
    if matches:
        holders = (replica for replica in rest if replica.bit & matches[0].holders)
        chosen += islice(holders, TUNING.best_cached_weighed)
    if tight_class is not None:
        alike = (r for r in rest if r.requests_as_tight_as(r.target_for(tight_class)))
        chosen += islice(alike, TUNING.lightest_weighed)
    if adapter:
        chosen += islice((r for r in rest if adapter in r.adapters_in_use), TUNING.lightest_weighed)
        chosen += islice((r for r in rest if _free_slots(r) > 0), TUNING.lightest_weighed)
    return [*chosen, rest[turn % len(rest)]]


def offer(
    waiter: Waiter, replica: Replica, cached_tokens: int, now_ms: float, *, insist: bool = False
) -> Offer | None:
    """None if the replica has no room for the request, unless the caller insists."""
    ticket, report = waiter.ticket, replica.report
    forecast = replica.forecast(now_ms, replica.gap_with(ticket.service_class))
    blocks, work_ms = replica.needs(ticket, cached_tokens)
    fullness = 0 if insist or not forecast.requests else _fullness(ticket, blocks, report, forecast)
    if fullness > 1:
        return None

    needs_a_slot = ticket.adapter and ticket.adapter not in replica.adapters_in_use
    if needs_a_slot and _free_slots(replica) <= 0 and not insist:
        return None

    late, cost, starts_in_ms, tightest = _timing(waiter, replica, forecast, work_ms, now_ms)
    if needs_a_slot:
        cost += TUNING.adapter_slot_cost * (1 + 1 / max(_free_slots(replica), 1)) / 2
        if replica.load_ms_for(ticket.adapter):
            cost += TUNING.adapter_load_cost * (1 + forecast.requests)
    cost += forecast.requests * TUNING.stream_cost + fullness**4 * TUNING.pressure_cost
    if replica.clearing and replica.clearing.ticket is not ticket:
        cost += TUNING.clearing_cost
    if report.best_effort and blocks > forecast.unused_blocks:
        cost += TUNING.preemption_cost
    if waiter.tightness:
        cost += _tightening_cost(waiter, replica, forecast, now_ms)
    ready = starts_in_ms <= TUNING.horizon_steps * forecast.step_ms and (
        tightest <= TUNING.rival_share or _may_squeeze(ticket, replica, work_ms, tightest, now_ms)
    )
    new_tokens = ticket.prompt_tokens - cached_tokens
    return Offer(late, cost, replica.bit, replica, new_tokens, work_ms, blocks, ready, fullness)


def _free_slots(replica: Replica) -> int:
    """A replica without LoRA has one, so that its engine can refuse the request by name."""
    held = replica.report.adapters
    return held.slots - len(replica.adapters_in_use) if held else 1


def _tightening_cost(
    waiter: Waiter, replica: Replica, tightened: ReplicaForecast, now_ms: float
) -> float:
    """One tight stream shortens all its replica's steps, so it should join others like it."""
    alike = replica.requests_as_tight_as(replica.target_for(waiter.ticket.service_class))
    cost = TUNING.tightening_cost * waiter.tightness * 0.5 ** (alike / TUNING.gathered_streams)
    made_late = len(tightened.late) - len(replica.forecast(now_ms).late)
    return cost + TUNING.broken_deadline_cost * max(made_late, 0)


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
    starts_in_ms = forecast.late_start_ms(waiter.due_ms, takes_ms, now_ms)
    if starts_in_ms > step_ms and replica.yields_to(waiter.ticket, now_ms):
        starts_in_ms = 0.0
    return _Timing(True, cost, starts_in_ms, tightest)


def _may_squeeze(
    ticket: Ticket, replica: Replica, work_ms: float, tightest: float, now_ms: float
) -> bool:
    """Whether a request may push another prompt close to its deadline, or past it."""
    if replica.yields_to(ticket, now_ms):
        return True
    # Only a much smaller prompt may make another late, and never one of a different tenant.
    worth_it = tightest < 1 or much_smaller(work_ms, replica.forecast(now_ms).largest_work_ms)
    return worth_it and not replica.serves_a_rival_of(ticket, now_ms)
