"""Admission as a whole: takes in every message, and hands out placements and grants."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from scheduler.admission import demand
from scheduler.admission.fleet.lag import Lag
from scheduler.admission.fleet.pools import Fleet
from scheduler.admission.grants import Granter, Renewal
from scheduler.admission.placement.backfill import Backfill, Decision
from scheduler.admission.queue.bounds import QueueLimits
from scheduler.admission.queue.quotas import Quotas
from scheduler.admission.queue.waiting import Waiting
from scheduler.messages import Deferral, Grant, Refusal, Report, Ticket, Usage
from scheduler.targets import Targets
from scheduler.tuning import TUNING, Tuning


@dataclass(frozen=True, slots=True)
class RankView:
    """One rank as admission sees it, including placements that are still on their way."""

    replica_id: str
    report: Report
    prefill_budget: int
    """Its replica's grant, in tokens a step beside the decodes last reported."""
    backlog_tokens: int
    gap_ms: float
    requests: int
    """Those with a latency target."""
    has_best_effort: bool


class SessionsView(NamedTuple):
    working_set_sessions: int
    working_set_tokens: int
    working_set_limit_tokens: int
    waiting_sessions: int
    turns: int
    moved_turns: int


class Admission:
    """Holds the queue and an account of each replica, all of which messages can rebuild.

    Call `decide` after new messages. Call it and `renew_grants` every `admission_tick_ms` too.
    """

    def __init__(
        self,
        targets: Targets,
        limits: QueueLimits,
        epoch: int,
        span_tokens: int,
        lag: Lag,
        quotas: Quotas | None = None,
        tuning: Tuning = TUNING,
    ) -> None:
        """`epoch` must be higher than that of any admission actor before this one.

        Each model has an `Admission` of its own. They share only the keys' `quotas`.
        """
        self.quotas = quotas or Quotas()
        self._fleet = Fleet(targets, lag, limits.prefix_keys, span_tokens, tuning)
        self.speakers = self._fleet.speakers
        self._waiting = Waiting(self._fleet, limits, self.quotas)
        self._queue = self._waiting.queue
        self._granter = Granter(self._fleet, self._waiting, epoch)
        self._backfill = Backfill(self._fleet, self._waiting, self._granter)

    @property
    def targets(self) -> Targets:
        return self._fleet.targets

    @property
    def jitter_ms(self) -> float:
        return self._fleet.lag.jitter_ms

    @property
    def queued_requests(self) -> int:
        return len(self._queue.timely)

    @property
    def queued_tokens(self) -> int:
        return self._queue.timely.tokens

    @property
    def queued_best_effort(self) -> int:
        """The two figures above leave these requests out."""
        return len(self._queue.best_effort)

    def ranks(self) -> list[RankView]:
        budgets = self._granter.prefill_budgets()
        return [
            RankView(
                r.replica_id,
                r.report,
                budgets[r.replica_id],
                *(r.backlog_tokens, r.target_ms, r.requests, r.has_best_effort),
            )
            for r in self._fleet.ranks()
        ]

    def sessions(self) -> SessionsView:
        seats, placed = self._waiting.working_set, self._backfill
        sizes = len(seats), seats.tokens, int(seats.most_tokens), len(seats.line)
        return SessionsView(*sizes, placed.turns, placed.moved_turns)

    def serving(self) -> list[str]:
        """The replicas that take new requests."""
        return list(self.lengths())

    def lengths(self) -> dict[str, int]:
        """Each serving replica holds the prompts that are shorter than this."""
        lengths: dict[str, int] = {}
        for rank in self._fleet.serving():
            lengths[rank.replica_id] = max(rank.kv_tokens, lengths.get(rank.replica_id, 0))
        return lengths

    def replicas_wanted(self, now_ms: float) -> dict[str, float]:
        """Each serving replica's share of the number of replicas that the load needs."""
        return demand.replicas_wanted(self._fleet.serving(), self._waiting, now_ms)

    def speakers_wanted(self) -> dict[str, float]:
        return self.speakers.wanted(len(self._queue.spoken))

    def retarget(self, targets: Targets) -> None:
        """Requests that are already queued keep their deadlines."""
        self._fleet.retarget(targets)

    # From workers

    def report(self, replica_id: str, report: Report, now_ms: float) -> bool:
        """Takes in a report, and says whether it changed which replicas are serving."""
        if changed := self._fleet.report(replica_id, report, now_ms):
            self._waiting.replicas_changed()
        return changed

    def remove_replica(self, replica_id: str) -> None:
        self._fleet.remove(replica_id)

    # From gateways

    def submit(self, ticket: Ticket, now_ms: float) -> Refusal | Deferral | None:
        """Queues a ticket, unless it is refused or must wait for a seat. A repeat is ignored."""
        return self._waiting.submit(ticket, now_ms)

    def cancel(self, ticket_id: str) -> None:
        self.quotas.cancel(ticket_id)
        self.speakers.cancel(ticket_id)
        if not self._waiting.cancel(ticket_id):
            self._fleet.refund(ticket_id)

    def used(self, usages: Iterable[Usage], now_ms: float) -> None:
        """Counts output against its tenant's fair share, and its key's quota."""
        for usage in usages:
            self._queue.count_output(usage)
            self.quotas.spend(usage.quota, usage.tokens, now_ms)

    def jittered(self, peak_ms: float) -> None:
        self._fleet.jittered(peak_ms)

    def cut_off(self, gateway: str, replica_ids: Collection[str]) -> None:
        """These are all the replicas that a gateway cannot reach. Its tickets go to others."""
        self._fleet.cut_off(gateway, replica_ids)
        self._waiting.replicas_changed()

    def drop_gateway(self, gateway: str) -> None:
        self._waiting.drop_gateway(gateway)
        self.speakers.drop_gateway(gateway)
        self._fleet.cut_off(gateway, ())

    # Decisions

    def decide(self, now_ms: float) -> list[Decision]:
        """Every placement and refusal that can be made now."""
        return [*self._waiting.take_pushed_out(), *self._backfill.decide(now_ms)]

    def grant(self, replica_id: str, now_ms: float) -> Grant:
        return self._granter.grant(self._fleet[replica_id], now_ms)

    def renew_grants(self, now_ms: float) -> list[Renewal]:
        """The grants to send now: those that have changed, or are half way to lapsing."""
        return self._granter.renewals(now_ms)
