"""The replicas that admission knows, and which of them can take a given ticket."""

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from scheduler.admission.fleet.caches import Caches
from scheduler.admission.fleet.forecast import Charge
from scheduler.admission.fleet.lag import Lag
from scheduler.admission.fleet.ledger import Replica
from scheduler.admission.fleet.sessions import Sessions
from scheduler.admission.fleet.speakers import Speakers
from scheduler.messages import Report, Ticket
from scheduler.step_time import StepTime
from scheduler.targets import Targets, yardstick_ms
from scheduler.tuning import Tuning


@dataclass(frozen=True, slots=True)
class Pool:
    """The replicas that take new requests for one model."""

    replicas: list[Replica]
    fastest: StepTime
    """The device that sets deadlines, so that they do not depend on where a request lands."""
    usual_gap_ms: float
    """Its default gap, by which waits and prices scale with the devices' speed."""
    least_kv_tokens: int
    most_kv_tokens: int

    @classmethod
    def of(cls, replicas: list[Replica]) -> "Pool":
        fastest = min((replica.report.step_time for replica in replicas), key=yardstick_ms)
        kv_tokens = [replica.kv_tokens for replica in replicas]
        return cls(replicas, fastest, Targets().gap_for(fastest), min(kv_tokens), max(kv_tokens))


class Fleet:
    """Holds the replicas that have reported, their caches, the sessions and the targets."""

    def __init__(
        self, targets: Targets, lag: Lag, prefix_keys: int, span_tokens: int, tuning: Tuning
    ) -> None:
        self.targets = targets
        self.tuning = tuning
        self.lag = lag
        self.caches = Caches(prefix_keys, span_tokens)
        self.sessions = Sessions(span_tokens, tuning)
        self.speakers = Speakers(tuning)
        self.pools: dict[str, Pool] = {}
        self.serving_since_ms = -math.inf
        """When a replica last came that holds longer prompts than any other, or was the first."""
        self._replicas: dict[str, Replica] = {}
        self._cut_off: dict[str, frozenset[str]] = {}

    def __iter__(self) -> Iterator[Replica]:
        return iter(self._replicas.values())

    def __getitem__(self, replica_id: str) -> Replica:
        return self._replicas[replica_id]

    @property
    def usual_gap_ms(self) -> float:
        return max((pool.usual_gap_ms for pool in self.pools.values()), default=0.0)

    def serving(self) -> list[Replica]:
        return [replica for pool in self.pools.values() for replica in pool.replicas]

    def pool_for(self, ticket: Ticket) -> Pool | None:
        """The replicas of the ticket's model that its gateway can reach.

        None if the ticket must wait for another: there are none, or only a missing one holds it.
        """
        pool, cut_off = self.pools.get(ticket.model), self._cut_off.get(ticket.gateway)
        if pool is None:
            return None
        longest = pool.most_kv_tokens
        if cut_off is not None:
            pool = replace(pool, replicas=[r for r in pool.replicas if r.id not in cut_off])
            longest = max((replica.kv_tokens for replica in pool.replicas), default=0)
        waits = not longest or (ticket.fits_fleet and ticket.prompt_tokens >= longest)
        return None if waits else pool

    def barred(self, ticket: Ticket) -> int:
        """The bits of its model's replicas that a ticket cannot use."""
        pool, cut_off = self.pools[ticket.model], self._cut_off.get(ticket.gateway, ())
        if ticket.prompt_tokens < pool.least_kv_tokens and not cut_off:
            return 0
        return sum(
            replica.bit
            for replica in pool.replicas
            if ticket.prompt_tokens >= replica.kv_tokens or replica.id in cut_off
        )

    def charge(self, replica: Replica, charge: Charge, now_ms: float) -> None:
        replica.charge(charge, now_ms)
        self.caches.charge(replica, charge)

    def refund(self, ticket_id: str) -> None:
        for replica in self:
            replica.refund(ticket_id)
            self.caches.refund(replica, ticket_id)

    def retarget(self, targets: Targets) -> None:
        self.targets = targets
        self._replan()

    def jittered(self, peak_ms: float) -> None:
        gap_ms = max((replica.target_ms for replica in self), default=0.0)
        self.lag.observe_jitter(peak_ms, gap_ms)
        self._replan()

    def _replan(self) -> None:
        """All at once, or those that still had the old gap would look emptier than the others."""
        for replica in self:
            replica.update(replica.report, self.targets, self.lag.jitter_ms, replica.reported_ms)

    def cut_off(self, gateway: str, replica_ids: Collection[str]) -> None:
        self._cut_off.pop(gateway, None)
        if replica_ids:
            self._cut_off[gateway] = frozenset(replica_ids)

    def report(self, replica_id: str, report: Report, now_ms: float) -> bool:
        """Takes in a report, and says whether it changed which replicas are serving."""
        replica = self._replicas.get(replica_id)
        if replica is None:
            replica = self._replicas[replica_id] = Replica(
                replica_id, self._unused_bit(), self.tuning, now_ms
            )
            changed = missed = True
        elif report.sequence <= replica.report.sequence:
            return False
        else:
            last = replica.report
            changed = report.draining != last.draining or report.model != last.model
            missed = report.sequence > last.sequence + 1

        replica.update(report, self.targets, self.lag.jitter_ms, now_ms)
        replica.wants_snapshot = (replica.wants_snapshot or missed) and not report.prefixes.whole
        self.caches.report(replica, now_ms)
        if changed:
            if all(pool.most_kv_tokens < replica.kv_tokens for pool in self.pools.values()):
                self.serving_since_ms = now_ms
            self.regroup()
        return changed

    def remove(self, replica_id: str) -> None:
        if replica := self._replicas.pop(replica_id, None):
            self.caches.forget(replica)
            self.regroup()

    def regroup(self) -> None:
        """Builds the pools again, from the replicas' latest reports."""
        by_model: dict[str, list[Replica]] = {}
        for replica in self:
            if not replica.report.draining:
                by_model.setdefault(replica.report.model, []).append(replica)
        self.pools = {model: Pool.of(replicas) for model, replicas in by_model.items()}

    def _unused_bit(self) -> int:
        used = {replica.bit for replica in self}
        return next(1 << n for n in itertools.count() if 1 << n not in used)
