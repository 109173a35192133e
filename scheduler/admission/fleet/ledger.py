"""Admission's account of a rank: its last report, plus what has been placed on it since."""

import math
from dataclasses import replace
from typing import NamedTuple

from scheduler.admission.fleet.forecast import ALONE, Charge, Forecast, Others
from scheduler.admission.fleet.lag import usable_ms
from scheduler.messages import BestEffortLoad, Report, Ticket
from scheduler.reservation import blocks_for, reserved_tokens
from scheduler.step_budget import best_effort_step_ms
from scheduler.targets import Targets
from scheduler.tuning import Tuning


class Reuse(NamedTuple):
    """What a rank has of a prompt."""

    cached_tokens: int = 0
    in_use_tokens: int = 0
    """Those of them that other requests hold. The rest are idle, and take free blocks."""
    host_tokens: int = 0
    """Those of them that it must load from its host cache."""


class Clock(NamedTuple):
    """What paces a replica's steps, and so those of all its ranks."""

    targets: Targets
    jitter_ms: float
    has_classes: bool
    """It holds requests, and the operator has defined classes."""
    target_ms: float
    """The gap target of the tightest class that has a request there."""
    gap_ms: float
    """The part of that target that a step may take."""


class Rank:
    """Holds a report and the charges since. A placement is charged at once, so that a burst does
    not herd onto the rank that last looked idle.

    After any change, its replica must call `follow`.
    """

    def __init__(
        self, replica_id: str, report: Report, bit: int, tuning: Tuning, now_ms: float
    ) -> None:
        self.replica_id, self.number, self.report = replica_id, report.rank, report
        self.id = f"{replica_id}/{report.rank}"
        self.tuning = tuning
        self.bit = bit
        """The one bit that stands for this rank in the prefix index."""
        self.charges: dict[str, Charge] = {}
        self.best_effort_charges: dict[str, Charge] = {}
        self.wants_snapshot = False
        self._claims: dict[tuple[str, int], float] = {}
        """Reports omit tenants, so admission remembers when the last prompt that each (tenant,
        priority) has here should finish prefill."""
        self._forecasts: dict[float, Forecast] = {}
        self._best_effort_forecast: Forecast | None = None
        self._placed_work_ms, self.placed_ms, self.reported_ms = 0.0, now_ms, now_ms
        self.usual_use = 0.0
        """The share of its blocks that has been in use over the last minutes."""
        self.seated_tokens = 0
        """The contexts of the working set that it has."""

    @property
    def kv_tokens(self) -> int:
        """The longest request that the rank can hold."""
        shape = self.report.shape
        tokens = shape.total_blocks * shape.block_size
        if shape.kv_layout:
            tokens = shape.kv_layout.longest_request(shape.total_blocks)
        return min(tokens, shape.context_length or tokens)

    @property
    def cache_tokens(self) -> int:
        """About how much of the sessions' contexts it can keep, in both tiers."""
        shape = self.report.shape
        device_tokens = shape.total_blocks * shape.block_size * shape.caches_prefixes
        if shape.kv_layout and shape.kv_layout.has_checkpoints:
            # Its host cache holds a copy of all that is on the device.
            return max(device_tokens, shape.host_tokens)
        return device_tokens + shape.host_tokens

    @property
    def adapters_in_use(self) -> list[int]:
        """Those of its requests with a latency target, from the busiest to the least busy."""
        reported = self.report.adapters.in_use if self.report.adapters else ()
        placed = [
            charge.ticket.adapter for charge in self.charges.values() if charge.ticket.adapter
        ]
        return [*dict.fromkeys([*reported, *placed])]

    @property
    def adapter_slots(self) -> int:
        """A rank without LoRA has one, so that its engine can refuse the request by name."""
        return self.report.adapters.slots if self.report.adapters else 1

    def load_ms_for(self, adapter: int) -> float:
        """0 if the adapter is loaded here, or is about to be."""
        held = self.report.adapters
        if not adapter or held is None or adapter in held.loaded or adapter in self.adapters_in_use:
            return 0.0
        return held.load_ms

    @property
    def lifetime_ms(self) -> float:
        """How long a grant, or a charge that no report confirms, stays in force."""
        lifetime_ms = self.tuning.lifetime_gaps * self.gap_ms
        return min(max(lifetime_ms, self.tuning.min_lifetime_ms), self.tuning.max_lifetime_ms)

    @property
    def backlog_tokens(self) -> int:
        tokens = self.report.backlog_tokens
        for charge in self.charges.values():
            tokens += charge.new_tokens
        return tokens

    @property
    def requests(self) -> int:
        """Those with a latency target."""
        return self.report.running + len(self.charges)

    @property
    def has_best_effort(self) -> bool:
        return bool(self.report.best_effort or self.best_effort_charges)

    def update(self, report: Report, now_ms: float) -> None:
        use = 1 - report.free_blocks / report.shape.total_blocks
        kept = 0.5 ** (max(now_ms - self.reported_ms, 0) / self.tuning.use_half_life_ms)
        self.usual_use = kept * self.usual_use + (1 - kept) * use
        self.report, self.reported_ms = report, now_ms
        # Only a report expires a charge: a silent rank must not come to look idle.
        if self.charges:
            self.charges = _unconfirmed(self.charges, report, now_ms)
        if self.best_effort_charges:
            self.best_effort_charges = _unconfirmed(self.best_effort_charges, report, now_ms)

    def charge(self, charge: Charge, now_ms: float) -> None:
        ticket = charge.ticket
        if ticket.best_effort:
            self.best_effort_charges[ticket.id] = charge
            return
        self.charges[ticket.id] = charge
        owner, until_ms = (ticket.tenant, ticket.priority), max(charge.due_ms, charge.expires_ms)
        if owner not in self._claims:
            self._claims = {owner: ms for owner, ms in self._claims.items() if ms > now_ms}
        self._claims[owner] = max(self._claims.get(owner, until_ms), until_ms)
        self._placed_work_ms = self._recent_work_ms(now_ms) + charge.work_ms
        self.placed_ms = now_ms

    def refund(self, ticket_id: str) -> bool:
        """Says whether the ticket had been charged here."""
        return bool(
            self.charges.pop(ticket_id, None) or self.best_effort_charges.pop(ticket_id, None)
        )

    def follow(self, clock: Clock, others: Others = ALONE) -> None:
        self._clock, self._others = clock, others
        self.target_ms, self.gap_ms = clock.target_ms, clock.gap_ms
        # A rank reports more often than it is weighed, so its forecast waits until it is needed.
        # Only `load_ms`, a rough figure that orders ranks for the shortlist, is kept up to date.
        self._forecasts.clear()
        self._best_effort_forecast = None
        step_time = self.report.step_time
        self.load_ms = (
            step_time.decode_step_ms(self.requests, self.report.context_tokens)
            + step_time.prefill_token_ms * self.backlog_tokens / 4
        )
        if others.requests:
            self.load_ms += step_time.shared_token_ms * (others.requests + sum(others.backlogs) / 4)

    def needs(self, ticket: Ticket, reuse: Reuse) -> tuple[int, float]:
        """The KV blocks and the prefill time that a request would take here."""
        report, (cached_tokens, in_use, _), tokens = self.report, reuse, ticket.prompt_tokens
        new_tokens = tokens - cached_tokens
        output_tokens = reserved_tokens(report.reserve_ratio, ticket.max_tokens)
        if layout := report.shape.kv_layout:
            blocks = layout.blocks_to_place(tokens, cached_tokens, in_use, output_tokens)
        else:
            blocks = blocks_for(tokens - in_use + output_tokens, report.shape.block_size)
        work_ms = report.step_time.chunk_ms(cached_tokens, new_tokens)
        if ticket.adapter:
            work_ms += self.load_ms_for(ticket.adapter)
        return blocks, work_ms + report.step_time.encoder_token_ms * ticket.encoder_tokens

    def target_for(self, service_class: str) -> float:
        """One class's gap target on this device."""
        return self._clock.targets.of(service_class).gap_for(self.report.step_time)

    def gap_with(self, service_class: str) -> float:
        """What `gap_ms` would be with one more request, of this class."""
        if not self._clock.targets.classes:
            return self.gap_ms
        gap_ms = usable_ms(self.target_for(service_class), self._clock.jitter_ms)
        return min(gap_ms, self.gap_ms) if self._clock.has_classes else gap_ms

    def yields_to(self, ticket: Ticket, now_ms: float) -> bool:
        """Whether every prompt here has a lower priority."""
        has_prompts = False
        for (_, priority), until_ms in self._claims.items():
            if until_ms > now_ms:
                if priority <= ticket.priority:
                    return False
                has_prompts = True
        return has_prompts

    def serves_a_rival_of(self, ticket: Ticket, now_ms: float) -> bool:
        """Whether another tenant, of no lower priority, may have a prompt here."""
        return any(
            tenant != ticket.tenant and priority <= ticket.priority and until_ms > now_ms
            for (tenant, priority), until_ms in self._claims.items()
        )

    def forecast(self, now_ms: float, gap_ms: float | None = None) -> Forecast:
        """With steps of at most `gap_ms`, or else of the rank's own."""
        gap_ms = gap_ms or self.gap_ms
        if (forecast := self._forecasts.get(gap_ms)) is None:
            forecast = self._forecasts[gap_ms] = Forecast(
                *(self.report, self.reported_ms, self.charges.values(), self._others),
                *(gap_ms, now_ms, self.tuning),
            )
        return forecast

    def forecast_for(self, ticket: Ticket, now_ms: float) -> Forecast:
        """What a new request would find. Only a best-effort one has such work in its way."""
        if not ticket.best_effort:
            return self.forecast(now_ms, self.gap_with(ticket.service_class))
        if self._best_effort_forecast is None:
            gap_ms = best_effort_step_ms(self._clock.targets, self.report.step_time)
            if self.requests or self._others.requests:
                gap_ms = min(gap_ms, self.gap_ms)
            report = _with_best_effort(self.report, self.tuning.best_effort_spare_blocks)
            charges = [*self.charges.values(), *self.best_effort_charges.values()]
            self._best_effort_forecast = Forecast(
                report, self.reported_ms, charges, self._others, gap_ms, now_ms, self.tuning
            )
        return self._best_effort_forecast

    def recent_prefill_share(self, now_ms: float) -> float:
        """The prefill placed here lately, as a share of the time that has passed."""
        return (
            self._recent_work_ms(now_ms)
            * math.log(2)
            / (self.tuning.load_half_life_gaps * self.gap_ms)
        )

    def _recent_work_ms(self, now_ms: float) -> float:
        half_lives = (now_ms - self.placed_ms) / (self.tuning.load_half_life_gaps * self.gap_ms)
        return self._placed_work_ms * 0.5**half_lives


def _with_best_effort(report: Report, spare_share: float) -> Report:
    """Counts its best-effort requests like any others, and the blocks that they must leave free."""
    load = report.best_effort or BestEffortLoad(0, 0, 0, 0, 0.0)
    spare_blocks = int(spare_share * report.shape.total_blocks)
    return replace(
        report,
        running=report.running + load.running,
        decodes=report.decodes + load.running,
        context_tokens=report.context_tokens + load.context_tokens,
        reserved_blocks=report.reserved_blocks + load.claimed_blocks + spare_blocks,
        backlog=[*report.backlog, (-math.inf, load.backlog_ms)],
        best_effort=None,
    )


def _unconfirmed(charges: dict[str, Charge], report: Report, now_ms: float) -> dict[str, Charge]:
    return {
        ticket_id: charge
        for ticket_id, charge in charges.items()
        if charge.expires_ms > now_ms and ticket_id not in report.received
    }
