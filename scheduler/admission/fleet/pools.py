"""The replicas that admission knows, and which of their ranks can take a given ticket."""

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from scheduler.admission.fleet.caches import Caches
from scheduler.admission.fleet.forecast import Charge
from scheduler.admission.fleet.lag import Lag
from scheduler.admission.fleet.ledger import Rank
from scheduler.admission.fleet.replicas import Replica
from scheduler.admission.fleet.sessions import Sessions
from scheduler.admission.fleet.speakers import Speakers
from scheduler.messages import Report, Ticket
from scheduler.step_time import StepTime
from scheduler.targets import Targets, yardstick_ms
from scheduler.tuning import Tuning


@dataclass(frozen=True, slots=True)
class Pool:
    """The ranks that take new requests for one model."""

    ranks: list[Rank]
    fastest: StepTime
    """The device that sets deadlines, so that they do not depend on where a request lands."""
    usual_gap_ms: float
    """Its default gap, by which waits and prices scale with the devices' speed."""
    least_kv_tokens: int
    most_kv_tokens: int

    @classmethod
    def of(cls, ranks: list[Rank]) -> "Pool":
        fastest = min((rank.report.step_time for rank in ranks), key=yardstick_ms)
        kv_tokens = [rank.kv_tokens for rank in ranks]
        return cls(ranks, fastest, Targets().gap_for(fastest), min(kv_tokens), max(kv_tokens))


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

    def ranks(self) -> list[Rank]:
        return [rank for replica in self for rank in replica.ranks.values()]

    def serving(self) -> list[Rank]:
        return [rank for pool in self.pools.values() for rank in pool.ranks]

    def pool_for(self, ticket: Ticket) -> Pool | None:
        """The ranks of the ticket's model that its gateway can reach.

        None if the ticket must wait for another: there are none, or only a missing one holds it.
        """
        pool, cut_off = self.pools.get(ticket.model), self._cut_off.get(ticket.gateway)
        if pool is None:
            return None
        longest = pool.most_kv_tokens
        if cut_off is not None:
            pool = replace(pool, ranks=[r for r in pool.ranks if r.replica_id not in cut_off])
            longest = max((rank.kv_tokens for rank in pool.ranks), default=0)
        waits = not longest or (ticket.fits_fleet and ticket.prompt_tokens >= longest)
        return None if waits else pool

    def barred(self, ticket: Ticket) -> int:
        """The bits of its model's ranks that a ticket cannot use."""
        pool, cut_off = self.pools[ticket.model], self._cut_off.get(ticket.gateway, ())
        if ticket.prompt_tokens < pool.least_kv_tokens and not cut_off:
            return 0
        return sum(
            rank.bit
            for rank in pool.ranks
            if ticket.prompt_tokens >= rank.kv_tokens or rank.replica_id in cut_off
        )

    def charge(self, rank: Rank, charge: Charge, now_ms: float) -> None:
        rank.charge(charge, now_ms)
        self._changed(self[rank.replica_id])
        self.caches.charge(rank, charge)

    def refund(self, ticket_id: str) -> None:
        for rank in self.ranks():
            if rank.refund(ticket_id):
                self._changed(self[rank.replica_id])
            self.caches.refund(rank, ticket_id)

    def retarget(self, targets: Targets) -> None:
        self.targets = targets
        self._replan()

    def jittered(self, peak_ms: float) -> None:
        gap_ms = max((replica.first.target_ms for replica in self), default=0.0)
        self.lag.observe_jitter(peak_ms, gap_ms)
        self._replan()

    def _replan(self) -> None:
        """All at once, or those that still had the old gap would look emptier than the others."""
        for replica in self:
            self._changed(replica)

    def _changed(self, replica: Replica) -> None:
        replica.changed(self.targets, self.lag.jitter_ms)

    def cut_off(self, gateway: str, replica_ids: Collection[str]) -> None:
        self._cut_off.pop(gateway, None)
        if replica_ids:
            self._cut_off[gateway] = frozenset(replica_ids)

    def report(self, replica_id: str, report: Report, now_ms: float) -> bool:
        """Takes in a report, and says whether it changed which replicas are serving."""
        replica = self._replicas.get(replica_id)
        if replica is None or (rank := replica.ranks.get(report.rank)) is None:
            rank = Rank(replica_id, report, self._unused_bit(), self.tuning, now_ms)
            replica = self._replicas.setdefault(replica_id, Replica(rank))
            replica.ranks[report.rank] = rank
            changed = missed = True
        elif report.sequence <= rank.report.sequence:
            return False
        else:
            last = rank.report
            changed = report.draining != last.draining or report.model != last.model
            missed = report.sequence > last.sequence + 1

        rank.update(report, now_ms)
        self._changed(replica)
        rank.wants_snapshot = (rank.wants_snapshot or missed) and not report.prefixes.whole
        self.caches.report(rank, now_ms)
        if changed:
            if all(pool.most_kv_tokens < rank.kv_tokens for pool in self.pools.values()):
                self.serving_since_ms = now_ms
            self.regroup()
        return changed

    def remove(self, replica_id: str) -> None:
        if replica := self._replicas.pop(replica_id, None):
            for rank in replica.ranks.values():
                self.caches.forget(rank)
            self.regroup()

    def regroup(self) -> None:
        """Builds the pools again, from the ranks' latest reports."""
        by_model: dict[str, list[Rank]] = {}
        for rank in self.ranks():
            if not rank.report.draining:
                by_model.setdefault(rank.report.model, []).append(rank)
        self.pools = {model: Pool.of(ranks) for model, ranks in by_model.items()}

    def _unused_bit(self) -> int:
        used = {rank.bit for rank in self.ranks()}
        return next(1 << n for n in itertools.count() if 1 << n not in used)
