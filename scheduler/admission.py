"""The one queue, and the decisions that empty it."""

from dataclasses import dataclass, field

from scheduler.limits import Limits
from scheduler.messages import Grant, Placement, Reason, Refusal, Report, Targets, Ticket


@dataclass(frozen=True, slots=True)
class ReplicaView:
    """One replica as admission sees it, placements on their way included."""

    id: str
    report: Report
    prefill_budget: int
    """The current grant, in tokens a step for the batch last reported."""
    backlog_tokens: int
    gap_ms: float


@dataclass
class _Replica:
    report: Report
    keys: set[int] = field(default_factory=set)
    charges: dict[str, tuple[float, int]] = field(default_factory=dict)

    @property
    def backlog_tokens(self) -> int:
        return self.report.backlog_tokens + sum(tokens for _, tokens in self.charges.values())


class Admission:
    def __init__(self, targets: Targets, limits: Limits, epoch: int, span_tokens: int) -> None:
        self.targets = targets
        self._limits = limits
        self._epoch = epoch
        self._span_tokens = span_tokens
        self._sequence = 0
        self._replicas: dict[str, _Replica] = {}
        self._queue: dict[str, tuple[Ticket, float]] = {}

    @property
    def queued_requests(self) -> int:
        return len(self._queue)

    @property
    def queued_tokens(self) -> int:
        return sum(ticket.prompt_tokens for ticket, _ in self._queue.values())

    def replicas(self) -> list[ReplicaView]:
        views = []
        for name, replica in self._replicas.items():
            report = replica.report
            gap_ms = self.targets.gap_for(report.step_time)
            decode_ms = report.step_time.decode_step_ms(report.decodes, report.context_tokens)
            budget = min(report.chunk_size, report.step_time.tokens_within(gap_ms - decode_ms))
            views.append(ReplicaView(name, report, budget, replica.backlog_tokens, gap_ms))
        return views

    def replicas_wanted(self, now_ms: float) -> dict[str, float]:
        """Each replica's share of the number of replicas that the load needs."""
        return {name: float(r.report.running > 0) for name, r in self._replicas.items()}

    def retarget(self, targets: Targets) -> None:
        self.targets = targets

    def report(self, replica_id: str, report: Report, now_ms: float) -> None:
        replica = self._replicas.setdefault(replica_id, _Replica(report))
        if report.sequence < replica.report.sequence:
            return
        replica.report = report
        if report.snapshot:
            replica.keys.clear()
        replica.keys.difference_update(report.keys_evicted)
        replica.keys.update(report.keys_added)
        replica.charges = {
            name: charge
            for name, charge in replica.charges.items()
            if name not in report.received and charge[0] > now_ms
        }

    def remove_replica(self, replica_id: str) -> None:
        self._replicas.pop(replica_id, None)

    def submit(self, ticket: Ticket, now_ms: float) -> Refusal | None:
        if len(self._queue) >= self._limits.queued_requests and not ticket.resumed:
            return Refusal(ticket.id, ticket.gateway, Reason.QUEUE_FULL, "The queue is full.", 1)
        self._queue[ticket.id] = ticket, now_ms - ticket.waited_ms
        return None

    def cancel(self, ticket_id: str) -> None:
        self._queue.pop(ticket_id, None)

    def drop_gateway(self, gateway: str) -> None:
        self._queue = {k: entry for k, entry in self._queue.items() if entry[0].gateway != gateway}

    def grant(self, replica_id: str, now_ms: float) -> Grant:
        report = self._replicas[replica_id].report
        self._sequence += 1
        gap_ms = self.targets.gap_for(report.step_time)
        return Grant(self._epoch, self._sequence, report.chunk_size, gap_ms, 2000.0, self.targets)

    def decide(self, now_ms: float) -> list[Placement | Refusal]:
        decisions: list[Placement | Refusal] = []
        for ticket, arrived_ms in list(self._queue.values()):
            options = []
            for name, replica in self._replicas.items():
                if replica.report.model == ticket.model and not replica.report.draining:
                    spans = sum(key in replica.keys for key in ticket.prefix_keys)
                    new = max(ticket.prompt_tokens - spans * self._span_tokens, 1)
                    batch = replica.report.running + len(replica.charges) + 1
                    options.append(((replica.backlog_tokens + new) * batch, name, new))
            if not options:
                continue
            _, name, new = min(options)
            replica = self._replicas[name]
            replica.charges[ticket.id] = now_ms + 5000, new
            allowed_ms = self.targets.first_token_ms(replica.report.step_time, ticket.prompt_tokens)
            due_in_ms = arrived_ms + allowed_ms - now_ms
            grant = self.grant(name, now_ms)
            decisions.append(Placement(ticket.id, ticket.gateway, name, grant, due_in_ms, new))
            del self._queue[ticket.id]
        return decisions
