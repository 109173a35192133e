"""Admission as a whole: takes in every message, and hands out placements and grants."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from scheduler.admission import bounds, demand, refusals
from scheduler.admission.best_effort import BestEffortDispatcher
from scheduler.admission.bounds import QueueLimits
from scheduler.admission.dispatch import Dispatcher
from scheduler.admission.fleet import Fleet
from scheduler.admission.grants import Granter, Renewal
from scheduler.admission.lag import Lag
from scheduler.admission.queue import Queue
from scheduler.admission.quotas import Quotas
from scheduler.admission.turns import Turns
from scheduler.messages import Grant, Placement, Refusal, Report, Ticket, Usage
from scheduler.targets import Targets


@dataclass(frozen=True, slots=True)
class ReplicaView:
    """One replica as admission sees it, including placements that are still on their way."""

    id: str
    report: Report
    prefill_budget: int
    """The current grant, in tokens a step beside the decodes last reported."""
    backlog_tokens: int
    gap_ms: float
    requests: int
    """Those with a latency target."""
    being_cleared: bool
    has_best_effort: bool


class Admission:
    """Holds the queues and an account of each replica, all of which messages can rebuild.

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
    ) -> None:
        """`epoch` must be higher than that of any admission actor before this one.

        Each model has an `Admission` of its own. They share only the keys' `quotas`.
        """
        self._limits = limits
        self._fleet = Fleet(targets, lag, limits.prefix_keys, span_tokens)
        self._queue = Queue()
        self._granter = Granter(self._fleet, self._queue, epoch)
        self.quotas = quotas = quotas or Quotas()
        self._timely = Dispatcher(self._fleet, self._queue, self._granter, quotas, limits)
        self._best_effort = BestEffortDispatcher(self._fleet, Queue(), self._granter, quotas)
        self._dispatchers: tuple[Turns, Turns] = self._timely, self._best_effort
        self._pushed_out: list[Refusal] = []

    @property
    def targets(self) -> Targets:
        return self._fleet.targets

    @property
    def jitter_ms(self) -> float:
        return self._fleet.lag.jitter_ms

    @property
    def queued_requests(self) -> int:
        return len(self._queue)

    @property
    def queued_tokens(self) -> int:
        return self._queue.tokens

    @property
    def queued_best_effort(self) -> int:
        """The two figures above leave these requests out."""
        return len(self._best_effort.queue)

    def replicas(self) -> list[ReplicaView]:
        budgets = self._granter.prefill_budgets()
        return [
            ReplicaView(
                *(r.id, r.report, budgets[r.id], r.backlog_tokens, r.target_ms),
                requests=r.report.running + len(r.charges),
                being_cleared=r.clearing is not None,
                has_best_effort=r.has_best_effort,
            )
            for r in self._fleet
        ]

    def serving(self) -> list[str]:
        """The replicas that take new requests."""
        return [replica.id for replica in self._fleet.serving()]

    def lengths(self) -> dict[str, int]:
        """Each serving replica holds the prompts that are shorter than this."""
        return {replica.id: replica.kv_tokens for replica in self._fleet.serving()}

    def replicas_wanted(self, now_ms: float) -> dict[str, float]:
        """Each serving replica's share of the number of replicas that the load needs."""
        queue = self._queue
        return demand.replicas_wanted(self._fleet.serving(), len(queue), queue.tokens, now_ms)

    def retarget(self, targets: Targets) -> None:
        """Requests that are already queued keep their deadlines."""
        self._fleet.retarget(targets)

    # From workers

    def report(self, replica_id: str, report: Report, now_ms: float) -> bool:
        """Takes in a report, and says whether it changed which replicas are serving."""
        if changed := self._fleet.report(replica_id, report, now_ms):
            self._replicas_changed()
        return changed

    def remove_replica(self, replica_id: str) -> None:
        self._fleet.remove(replica_id)

    # From gateways

    def submit(self, ticket: Ticket, now_ms: float) -> Refusal | None:
        """Queues a ticket, unless it is refused at once. A repeat of a queued one is ignored."""
        dispatcher = self._dispatchers[ticket.best_effort]
        queue = dispatcher.queue
        if queue.get(ticket.id):
            return None
        pool = self._fleet.pools.get(ticket.model)
        if pool and ticket.prompt_tokens >= pool.most_kv_tokens and not ticket.fits_fleet:
            return refusals.too_large(ticket, pool.most_kv_tokens)
        if not (ticket.resumed or ticket.accepted):
            if refusal := self.quotas.check(ticket, now_ms):
                return refusal
            for refusal in bounds.make_room(ticket, queue, self._limits, now_ms):
                if (victim := queue.get(refusal.ticket_id)) is None:
                    return refusal
                dispatcher.withdraw(victim)
                self._pushed_out.append(refusal)
        self.quotas.take(ticket, now_ms)
        dispatcher.line_up(queue.add(ticket, now_ms - ticket.waited_ms), now_ms)
        return None

    def cancel(self, ticket_id: str) -> None:
        self.quotas.cancel(ticket_id)
        for dispatcher in self._dispatchers:
            if waiter := dispatcher.queue.get(ticket_id):
                dispatcher.withdraw(waiter)
                return
        for replica in self._fleet:
            replica.refund(ticket_id)
            self._fleet.promises.cancel(replica, ticket_id)

    def used(self, usages: Iterable[Usage], now_ms: float) -> None:
        """Counts output against its tenant's fair share, and its key's quota."""
        for tenant, weight, best_effort, quota, tokens in usages:
            self._dispatchers[best_effort].queue.count_output(tenant, tokens, weight)
            self.quotas.spend(quota, tokens, now_ms)

    def jittered(self, peak_ms: float) -> None:
        self._fleet.jittered(peak_ms)

    def cut_off(self, gateway: str, replica_ids: Collection[str]) -> None:
        """These are all the replicas that a gateway cannot reach. Its tickets go to others."""
        self._fleet.cut_off(gateway, replica_ids)
        self._replicas_changed()

    def drop_gateway(self, gateway: str) -> None:
        self.quotas.drop_gateway(gateway)
        for dispatcher in self._dispatchers:
            for waiter in [w for w in dispatcher.queue if w.ticket.gateway == gateway]:
                dispatcher.withdraw(waiter)
        self._pushed_out = [refusal for refusal in self._pushed_out if refusal.gateway != gateway]
        self._fleet.cut_off(gateway, ())

    # Decisions

    def decide(self, now_ms: float) -> list[Placement | Refusal]:
        """Every placement and refusal that can be made now."""
        pushed_out, self._pushed_out = self._pushed_out, []
        return [*pushed_out, *self._timely.decide(now_ms), *self._best_effort.decide(now_ms)]

    def grant(self, replica_id: str, now_ms: float) -> Grant:
        return self._granter.grant(self._fleet[replica_id], now_ms)

    def renew_grants(self, now_ms: float) -> list[Renewal]:
        """The grants to send now: those that have changed, or are half way to lapsing."""
        return self._granter.renewals(now_ms)

    def _replicas_changed(self) -> None:
        for dispatcher in self._dispatchers:
            dispatcher.replicas_changed()
