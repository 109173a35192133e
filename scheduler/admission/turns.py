"""Gives a queue's waiters their turns. A subclass decides what becomes of each."""

import abc
import math

from scheduler.admission import refusals
from scheduler.admission.fleet import Fleet, Pool
from scheduler.admission.forecast import Charge
from scheduler.admission.grants import Granter
from scheduler.admission.placement import Offer
from scheduler.admission.queue import Queue, Waiter
from scheduler.admission.quotas import Quotas
from scheduler.messages import Placement, Refusal
from scheduler.tuning import TUNING

Decision = Placement | Refusal


class Turns(abc.ABC):
    """Each waiter is in one of three places: lined up in the queue, held, or unserved.

    A held waiter had its turn, but no replica could start it. It lines up again at the next review.
    An unserved waiter has no replica to go to at all. It lines up again when the replicas change.
    """

    def __init__(self, fleet: Fleet, queue: Queue, granter: Granter, quotas: Quotas) -> None:
        self.queue = queue
        self._fleet = fleet
        self._granter = granter
        self._quotas = quotas
        self._held: dict[Waiter, Offer | None] = {}
        """Each held waiter, with the offer that it is waiting to take up, if it had one."""
        self._unserved: dict[Waiter, float] = {}
        """Each unserved waiter, with the time since which it has been."""
        self._next_review_ms = -math.inf

    @abc.abstractmethod
    def decide(self, now_ms: float) -> list[Decision]:
        """Every placement and refusal that can be made now."""

    @abc.abstractmethod
    def _set_deadline(self, waiter: Waiter, pool: Pool) -> None: ...

    @abc.abstractmethod
    def _weigh(self, waiter: Waiter, pool: Pool, now_ms: float) -> Placement | None:
        """Places a waiter whose turn it is, or else holds it or moves it back in line."""

    def line_up(self, waiter: Waiter, now_ms: float) -> None:
        """Gives a waiter its deadline and its place in line."""
        if pool := self._fleet.pool_for(waiter.ticket):
            self._unserved.pop(waiter, None)
            self._set_deadline(waiter, pool)
            self.queue.line_up(waiter)
        else:
            self.queue.set_aside(waiter)
            self._unserved.setdefault(waiter, now_ms)

    def replicas_changed(self) -> None:
        for waiter, since_ms in list(self._unserved.items()):
            self.line_up(waiter, since_ms)

    def withdraw(self, waiter: Waiter) -> None:
        """Takes out a waiter that was cancelled or refused."""
        self._quotas.refund(waiter.ticket)
        self._remove(waiter)

    def _remove(self, waiter: Waiter, served_tokens: int = 0) -> None:
        self.queue.remove(waiter, served_tokens)
        self._held.pop(waiter, None)
        self._unserved.pop(waiter, None)

    def _review(self, now_ms: float) -> bool:
        """Lines the held waiters up again if that is due, and says whether it was."""
        if now_ms < self._next_review_ms:
            return False
        self._next_review_ms = now_ms + TUNING.review_every_ms
        for waiter in self._held:
            self.queue.line_up(waiter)
        self._held.clear()
        return True

    def _consider(self, waiter: Waiter, now_ms: float) -> Decision | None:
        pool = self._fleet.pool_for(waiter.ticket)
        if pool is None:
            self.line_up(waiter, now_ms)
            return None
        if waiter.ticket.prompt_tokens >= pool.most_kv_tokens:
            self.withdraw(waiter)
            return refusals.too_large(waiter.ticket, pool.most_kv_tokens)
        return self._weigh(waiter, pool, now_ms)

    def _hold(self, waiter: Waiter, awaited: Offer | None) -> None:
        self.queue.set_aside(waiter)
        self._held[waiter] = awaited

    def _place(self, waiter: Waiter, offer: Offer, now_ms: float) -> Placement:
        ticket, replica = waiter.ticket, offer.replica
        expires_ms = now_ms + replica.lifetime_ms
        charge = Charge(
            expires_ms,
            waiter.due_ms,
            offer.work_ms,
            offer.new_tokens,
            ticket.prompt_tokens,
            offer.blocks,
            ticket.service_class,
            ticket.adapter,
        )
        replica.charge(ticket, charge, now_ms)
        cached_tokens = ticket.prompt_tokens - offer.new_tokens
        computed_by_ms = max(waiter.due_ms, expires_ms + offer.work_ms)
        self._fleet.promises.make(replica, ticket, cached_tokens, computed_by_ms)
        self._remove(waiter, served_tokens=offer.new_tokens)
        return Placement(
            ticket_id=ticket.id,
            gateway=ticket.gateway,
            replica_id=replica.id,
            grant=self._granter.for_placement(replica, now_ms),
            due_in_ms=waiter.due_ms - now_ms,
            charged_tokens=offer.new_tokens,
            margin_ms=waiter.margin_ms,
            gap_ms=replica.target_for(ticket.service_class),
            quota_left=self._quotas.left(ticket.quota, now_ms),
        )
