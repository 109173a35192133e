"""Admission's account of a replica: its last report, plus what has been placed on it since."""

import math
from typing import NamedTuple

from scheduler.gateway.jitter import usable_ms
from scheduler.messages import Report, Ticket
from scheduler.step_budget import headroom, prefill_share, step_limit_ms
from scheduler.targets import QUIET_STEPS_PER_GAP, Targets

# Decodes may fill this much of the gap. The rest is for their growth, and for some prefill.
DECODE_SHARE_OF_GAP = 0.8
# Placed work counts towards a replica's recent load with this half-life.
LOAD_HALF_LIFE_GAPS = 200


class Charge(NamedTuple):
    """A placement that the replica has not confirmed yet."""

    expires_ms: float
    due_ms: float
    work_ms: float
    new_tokens: int
    prompt_tokens: int
    blocks: int


class Forecast:
    """What a replica will do if it is sent nothing more."""

    __slots__ = (
        "ceiling_ms",
        "decode_ms",
        "free_blocks",
        "largest_work_ms",
        "late",
        "on_time",
        "requests",
        "share",
        "step_ms",
        "work_ms",
    )

    def __init__(self, replica: "Replica", now_ms: float) -> None:
        report, gap_ms, step_time = replica.report, replica.gap_ms, replica.report.step_time
        self.requests = report.running + len(replica.charges)
        self.free_blocks = report.free_blocks - report.reserved_blocks - report.backlog_blocks
        context_tokens = report.context_tokens + report.backlog_tokens
        prompts = [(replica.reported_ms + due_in, work) for due_in, work in report.backlog]
        for charge in replica.charges.values():
            self.free_blocks -= charge.blocks
            context_tokens += charge.prompt_tokens
            prompts.append((charge.due_ms, charge.work_ms))

        self.decode_ms = step_time.decode_step_ms(self.requests, context_tokens)
        """A step without prefill, once every prompt has become a stream."""
        self.ceiling_ms = DECODE_SHARE_OF_GAP * gap_ms
        """How far `decode_ms` may be let grow."""
        if self.ceiling_ms < step_time.quiet_ms:
            # Not even one stream meets the target, so there is no sense in rationing them by it.
            self.ceiling_ms = QUIET_STEPS_PER_GAP * step_time.quiet_ms

        now_decode_ms = step_time.decode_step_ms(report.decodes, report.context_tokens)
        mean_decode_ms = (now_decode_ms + self.decode_ms) / 2
        planned = headroom(report.step_error)
        # Under a relaxed gap target it is the chunk size that ends a step.
        full_chunk_ms = mean_decode_ms + step_time.chunk_ms(0, report.chunk_size)
        self.step_ms = min(step_limit_ms(gap_ms, mean_decode_ms), full_chunk_ms / planned)
        spare_ms = self.step_ms * planned - mean_decode_ms
        self.share = prefill_share(spare_ms, mean_decode_ms)
        """Of the replica's time, for prefill."""

        self.work_ms = self.largest_work_ms = busy_ms = 0.0
        self.on_time: list[tuple[float, float]] = []
        """(when it is due, ms from now until it is done) for each prompt, in order."""
        self.late: list[tuple[float, float]] = []
        """(when it is due, ms that it will take)."""
        for due_ms, work_ms in sorted(prompts):
            self.work_ms += work_ms
            self.largest_work_ms = max(self.largest_work_ms, work_ms)
            if now_ms + busy_ms + work_ms < due_ms:
                busy_ms += work_ms / self.share
                self.on_time.append((due_ms, busy_ms))
            else:
                self.late.append((due_ms, work_ms / self.share))


class Replica:
    def __init__(self, id: str, bit: int, now_ms: float) -> None:
        """It is of no use until `update` has given it a report."""
        self.id = id
        self.bit = bit
        """Its name in the prefix index."""
        self.charges: dict[str, Charge] = {}
        self.wants_snapshot = False
        self._claims: dict[tuple[str, int], float] = {}
        """Until when each (tenant, priority) may have a prompt here. Reports do not say."""
        self._forecast: Forecast | None = None
        self._placed_work_ms, self._placed_ms = 0.0, now_ms

    @property
    def kv_tokens(self) -> int:
        return self.report.total_blocks * self.report.block_size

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

    def forecast(self, now_ms: float) -> Forecast:
        if self._forecast is None:
            self._forecast = Forecast(self, now_ms)
        return self._forecast

    def recent_prefill_share(self, now_ms: float) -> float:
        """The prefill placed here lately, as a share of the time that has passed."""
        return self._recent_work_ms(now_ms) * math.log(2) / (LOAD_HALF_LIFE_GAPS * self.gap_ms)

    def _recent_work_ms(self, now_ms: float) -> float:
        half_lives = (now_ms - self._placed_ms) / (LOAD_HALF_LIFE_GAPS * self.gap_ms)
        return self._placed_work_ms * 0.5**half_lives

    def _changed(self) -> None:
        # Reports outnumber looks at any one replica, so only a rough figure is kept up to date.
        self._forecast = None
        report, step_time = self.report, self.report.step_time
        requests = report.running + len(self.charges)
        self.load_ms = (
            step_time.decode_step_ms(requests, report.context_tokens)
            + step_time.prefill_token_ms * self.backlog_tokens / 4
        )
