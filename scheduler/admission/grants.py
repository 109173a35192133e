"""Turns the cluster's prefill work into each replica's budget, and decides when to send it."""

import math
from typing import NamedTuple

from scheduler.admission import demand
from scheduler.admission.fleet.ledger import Rank
from scheduler.admission.fleet.pools import Fleet
from scheduler.admission.fleet.replicas import Replica
from scheduler.admission.queue.waiting import Waiting
from scheduler.messages import Grant
from scheduler.step_budget import headroom, idle_step_ms, least_prefill_ms, step_limit_ms


class Budget(NamedTuple):
    tokens: int
    step_ms: float


class Renewal(NamedTuple):
    replica_id: str
    grant: Grant
    demand: float
    """This replica's part of the number of replicas that the load needs."""


class Granter:
    """Numbers the grants, so that a worker can tell the latest whichever way they come.

    A grant reaches a worker with each placement, through the gateway, and directly as a renewal.
    """

    def __init__(self, fleet: Fleet, waiting: Waiting, epoch: int) -> None:
        self._fleet = fleet
        self._waiting = waiting
        self._epoch = epoch
        self._sequence = 0
        self._backlog_steps = 0.0
        self._next_survey_ms = -math.inf

    def grant(self, replica: Replica, now_ms: float) -> Grant:
        if now_ms >= self._next_survey_ms:
            self._next_survey_ms = now_ms + self._fleet.tuning.survey_every_ms
            self._fleet.regroup()
            self._backlog_steps = self._survey()
        self._sequence += 1
        return Grant(
            self._epoch,
            self._sequence,
            *self._budget(replica, self._backlog_steps, now_ms),
            replica.first.lifetime_ms,
            self._fleet.targets,
            any(rank.wants_snapshot for rank in replica.ranks.values()),
        )

    def for_placement(self, replica: Replica, now_ms: float) -> Grant:
        """It may never arrive, so it does not put off the next renewal."""
        replica.granted = self.grant(replica, now_ms)
        return replica.granted

    def renewals(self, now_ms: float) -> list[Renewal]:
        due, tolerance = [], self._fleet.tuning.grant_tolerance
        for replica in self._fleet:
            grant = self.grant(replica, now_ms)
            if now_ms >= replica.renew_at_ms or _differs(grant, replica.granted, tolerance):
                replica.granted, replica.renew_at_ms = grant, now_ms + grant.lifetime_ms / 2
                due.append((replica.id, grant))
        if not due:
            return []
        wanted = demand.replicas_wanted(self._fleet.serving(), self._waiting, now_ms)
        return [Renewal(id, grant, wanted.get(id, 0.0)) for id, grant in due]

    def prefill_budgets(self) -> dict[str, int]:
        """What each replica's grant comes to in tokens, for people to read."""
        backlog_steps, budgets = self._survey(), {}
        for replica in self._fleet:
            budget = self._budget(replica, backlog_steps, replica.first.reported_ms)
            budgets[replica.id] = min(budget.tokens, _spare_tokens(replica.first, budget.step_ms))
        return budgets

    def _survey(self) -> float:
        """The full steps that the whole cluster would need to clear all its prefill."""
        serving = self._fleet.serving()
        _, queued_tokens = self._waiting.servable()
        tokens = queued_tokens + sum([rank.backlog_tokens for rank in serving])
        return tokens / max(sum([_spare_tokens(r, r.gap_ms) for r in serving]), 1)

    def _budget(self, replica: Replica, backlog_steps: float, now_ms: float) -> Budget:
        rank = replica.first
        report, forecast = rank.report, rank.forecast(now_ms)
        limit_ms = step_limit_ms(rank.gap_ms, forecast.decode_ms)
        without_prefill_ms = min(forecast.beside_ms / headroom(report.step_error), limit_ms)
        own_steps = forecast.work_ms / (forecast.share * forecast.step_ms)
        share = max(own_steps, backlog_steps) / rank.tuning.clear_within_steps
        share = min(max(share, rank.tuning.min_share_of_spare), 1)
        if rank.has_best_effort or len(replica.ranks) > 1:
            # Shorter steps would only speed streams up beyond their target, at the cost of work
            # that this forecast leaves out.
            share = 1
        # The time cap protects streams. With none, it is the token cap that ends a step.
        idle_tokens = report.step_time.tokens_within(idle_step_ms(self._fleet.targets, limit_ms))
        return Budget(
            tokens=min(max(idle_tokens, rank.tuning.min_chunk_tokens), report.shape.chunk_size),
            step_ms=limit_ms - (1 - share) * (limit_ms - without_prefill_ms),
        )


def _spare_tokens(rank: Rank, step_ms: float) -> int:
    """The prefill that fits a step of this length, beside the batch last reported."""
    report = rank.report
    beside_ms = report.step_time.beside_prefill_ms(report.decodes, report.context_tokens)
    spare_ms = step_ms * headroom(report.step_error) - beside_ms
    spare_ms = max(spare_ms, least_prefill_ms(report.step_time, rank.target_ms))
    return min(max(report.step_time.tokens_within(spare_ms), 1), report.shape.chunk_size)


def _differs(new: Grant, held: Grant | None, tolerance: float) -> bool:
    return (
        held is None
        or new.wants_snapshot
        or new.targets != held.targets
        or not math.isclose(new.tokens, held.tokens, rel_tol=tolerance)
        or not math.isclose(new.step_ms, held.step_ms, rel_tol=tolerance)
    )
