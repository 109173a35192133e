"""Admission's account of a replica: its last report, plus what has been placed on it since."""

import math

from scheduler.admission.forecast import Charge, ReplicaForecast
from scheduler.admission.lag import usable_ms
from scheduler.messages import Grant, Report, Ticket
from scheduler.targets import Targets
from scheduler.tuning import TUNING


class Replica:
    """Holds a report and the charges since. A placement is charged at once, so that a burst does
    not herd onto the replica that last looked idle."""

    def __init__(self, id: str, bit: int, now_ms: float) -> None:
        """Call `update` with a first report before anything else."""
        self.id = id
        self.bit = bit
        """The one bit that stands for this replica in the prefix index."""
        self.charges: dict[str, Charge] = {}
        self.wants_snapshot = False
        self.cleared_for: str | None = None
        """The ticket of a waiting prompt that needs more blocks than any replica has free."""
        self.granted: Grant | None = None
        self.renew_at_ms = -math.inf
        self._claims: dict[tuple[str, int], float] = {}
        """Reports omit tenants, so admission remembers when the last prompt that each (tenant,
        priority) has here should finish prefill."""
        self._forecast: ReplicaForecast | None = None
        self._placed_work_ms, self._placed_ms = 0.0, now_ms

    @property
    def kv_tokens(self) -> int:
        """The longest request that the replica's KV cache can hold."""
        if layout := self.report.kv_layout:
            return layout.longest_request(self.report.total_blocks)
        return self.report.total_blocks * self.report.block_size

    @property
    def lifetime_ms(self) -> float:
        """How long a grant, or a charge that no report confirms, stays in force."""
        lifetime_ms = TUNING.lifetime_gaps * self.gap_ms
        return min(max(lifetime_ms, TUNING.min_lifetime_ms), TUNING.max_lifetime_ms)

    @property
    def backlog_tokens(self) -> int:
        tokens = self.report.backlog_tokens
        for charge in self.charges.values():
            tokens += charge.new_tokens
        return tokens

    def update(self, report: Report, targets: Targets, jitter_ms: float, now_ms: float) -> None:
        self.report, self.reported_ms = report, now_ms
        self.target_ms = targets.gap_for(report.step_time)
        self.gap_ms = usable_ms(self.target_ms, jitter_ms)
        """The part of the gap target that a step may take."""
        if self.charges:
            # Only a report expires a charge: a silent replica must not come to look idle.
            self.charges = {
                ticket_id: charge
                for ticket_id, charge in self.charges.items()
                if charge.expires_ms > now_ms and ticket_id not in report.received
            }
        self._changed()

    def charge(self, ticket: Ticket, charge: Charge, now_ms: float) -> None:
        self.charges[ticket.id] = charge
        owner, until_ms = (ticket.tenant, ticket.priority), max(charge.due_ms, charge.expires_ms)
        if owner not in self._claims:
            self._claims = {owner: ms for owner, ms in self._claims.items() if ms > now_ms}
        self._claims[owner] = max(self._claims.get(owner, until_ms), until_ms)
        self._placed_work_ms = self._recent_work_ms(now_ms) + charge.work_ms
        self._placed_ms = now_ms
        self._changed()

    def refund(self, ticket_id: str) -> None:
        if self.charges.pop(ticket_id, None):
            self._changed()

    def yields_to(self, ticket: Ticket, now_ms: float) -> bool:
        """Whether every prompt here has a lower priority."""
        priorities = [priority for (_, priority), ms in self._claims.items() if ms > now_ms]
        return bool(priorities) and ticket.priority < min(priorities)

    def serves_a_rival_of(self, ticket: Ticket, now_ms: float) -> bool:
        """Whether another tenant, of no lower priority, may have a prompt here."""
        return any(
            tenant != ticket.tenant and priority <= ticket.priority and until_ms > now_ms
            for (tenant, priority), until_ms in self._claims.items()
        )

    def forecast(self, now_ms: float) -> ReplicaForecast:
        if self._forecast is None:
            self._forecast = ReplicaForecast(
                self.report, self.reported_ms, self.charges.values(), self.gap_ms, now_ms
            )
        return self._forecast

    def recent_prefill_share(self, now_ms: float) -> float:
        """The prefill placed here lately, as a share of the time that has passed."""
        return (
            self._recent_work_ms(now_ms) * math.log(2) / (TUNING.load_half_life_gaps * self.gap_ms)
        )

    def _recent_work_ms(self, now_ms: float) -> float:
        half_lives = (now_ms - self._placed_ms) / (TUNING.load_half_life_gaps * self.gap_ms)
        return self._placed_work_ms * 0.5**half_lives

    def _changed(self) -> None:
        # A replica reports more often than it is weighed, so its forecast waits until it is needed.
        # Only `load_ms`, a rough figure that ranks replicas for the shortlist, is kept up to date.
        self._forecast = None
        report, step_time = self.report, self.report.step_time
        requests = report.running + len(self.charges)
        self.load_ms = (
            step_time.decode_step_ms(requests, report.context_tokens)
            + step_time.prefill_token_ms * self.backlog_tokens / 4
        )
