"""The replicas that admission knows, and what they hold."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from scheduler.admission.grants import spare_tokens
from scheduler.admission.ledger import Replica
from scheduler.admission.prefix_index import PrefixIndex
from scheduler.messages import Report
from scheduler.step_time import StepTime
from scheduler.targets import Targets, yardstick_ms


@dataclass(frozen=True, slots=True)
class Pool:
    """The replicas that take new requests for one model."""

    replicas: list[Replica]
    fastest: StepTime
    """Deadlines are set by this, so that they do not depend on where a request lands."""
    least_kv_tokens: int
    most_kv_tokens: int

    @classmethod
    def of(cls, replicas: list[Replica]) -> "Pool":
        step_times = (replica.report.step_time for replica in replicas)
        fastest = min(step_times, key=yardstick_ms)
        kv_tokens = [replica.kv_tokens for replica in replicas]
        return cls(replicas, fastest, min(kv_tokens), max(kv_tokens))


class Fleet:
    def __init__(self, prefix_keys_per_replica: int) -> None:
        self.prefixes = PrefixIndex(prefix_keys_per_replica)
        self.pools: dict[str, Pool] = {}
        self._replicas: dict[str, Replica] = {}

    def __iter__(self) -> Iterator[Replica]:
        return iter(self._replicas.values())

    def __getitem__(self, replica_id: str) -> Replica:
        return self._replicas[replica_id]

    def serving(self) -> list[Replica]:
        return [replica for pool in self.pools.values() for replica in pool.replicas]

    def report(
        self, replica_id: str, report: Report, targets: Targets, jitter_ms: float, now_ms: float
    ) -> bool:
        """Takes in a report, and says whether it changed who is serving."""
        replica = self._replicas.get(replica_id)
        if replica is None:
            replica = self._replicas[replica_id] = Replica(replica_id, self._unused_bit(), now_ms)
            changed = missed = True
        elif report.sequence <= replica.report.sequence:
            return False
        else:
            last = replica.report
            changed = report.draining != last.draining or report.model != last.model
            missed = report.sequence > last.sequence + 1

        replica.update(report, targets, jitter_ms, now_ms)
        if report.snapshot:
            self.prefixes.forget(replica.bit)
            replica.wants_snapshot = False
        elif missed:
            replica.wants_snapshot = True
        if report.keys_added or report.keys_evicted:
            self.prefixes.update(replica.bit, report.keys_added, report.keys_evicted)
        if changed:
            self.regroup()
        return changed

    def remove(self, replica_id: str) -> None:
        if replica := self._replicas.pop(replica_id, None):
            self.prefixes.forget(replica.bit)
            self.regroup()

    def regroup(self) -> None:
        by_model: dict[str, list[Replica]] = {}
        for replica in self:
            if not replica.report.draining:
                by_model.setdefault(replica.report.model, []).append(replica)
        self.pools = {model: Pool.of(replicas) for model, replicas in by_model.items()}

    def backlog_steps(self, queued_tokens: int) -> float:
        """The full steps that it would take to clear all prefill, shared out by spare time."""
        serving = self.serving()
        tokens = queued_tokens + sum([replica.backlog_tokens for replica in serving])
        return tokens / max(sum([spare_tokens(r, r.gap_ms) for r in serving]), 1)

    def _unused_bit(self) -> int:
        used = {replica.bit for replica in self}
        return next(1 << n for n in itertools.count() if 1 << n not in used)
