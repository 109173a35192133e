"""Works out what a rank will do with the work that it has, and where a new prompt would fit."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from scheduler.messages import Report, Ticket
from scheduler.step_budget import headroom, least_prefill_ms, prefill_share, step_limit_ms
from scheduler.targets import QUIET_STEPS_PER_GAP
from scheduler.tuning import Tuning


class Charge(NamedTuple):
    """A placement that the rank has not yet confirmed in a report."""

    ticket: Ticket
    expires_ms: float
    due_ms: float
    work_ms: float
    new_tokens: int
    blocks: int


class Others(NamedTuple):
    """What the other ranks of a replica add to a rank's steps."""

    requests: int = 0
    most_requests: int = 0
    most_context_tokens: int = 0
    """On any one rank."""
    backlogs: Sequence[int] = ()
    """The prompt tokens that each has yet to compute, where it has any."""


ALONE = Others()


class Effect(NamedTuple):
    """What happens if a new prompt joins a rank's backlog in order of deadline."""

    starts_in_ms: float
    harm: float
    """The risk that it adds to the prompts that it overtakes, in deadlines missed."""
    tightest: float
    """The largest share of its remaining time that any of those prompts would then use."""


class Forecast:
    """What a rank will do if it is sent nothing more.

    Work is in milliseconds of the device alone. Dividing it by `share` gives the time that it takes
    beside the rank's streams.
    """

    __slots__ = (
        "_prompts",
        "_shared_token_ms",
        "_tuning",
        "beside_ms",
        "ceiling_ms",
        "decode_ms",
        "free_blocks",
        "late",
        "on_time",
        "others",
        "requests",
        "share",
        "step_ms",
        "work_ms",
    )

    def __init__(
        self,
        report: Report,
        reported_ms: float,
        charges: Collection[Charge],
        others: Others,
        gap_ms: float,
        now_ms: float,
        tuning: Tuning,
    ) -> None:
        self._tuning, self.others = tuning, others
        self.requests = report.running + len(charges)
        self.free_blocks = report.free_blocks - report.reserved_blocks - report.backlog_blocks
        context_tokens = report.context_tokens + report.backlog_tokens
        prompts = [(reported_ms + due_in, work) for due_in, work in report.backlog]
        for charge in charges:
            self.free_blocks -= charge.blocks
            context_tokens += charge.ticket.prompt_tokens
            prompts.append((charge.due_ms, charge.work_ms))
        if load := report.best_effort:
            self.free_blocks += min(
                load.held_blocks, report.shape.total_blocks - report.free_blocks
            )
        self._size_steps(report, context_tokens, gap_ms)
        self._order_prompts(prompts, now_ms)

    def _size_steps(self, report: Report, context_tokens: int, gap_ms: float) -> None:
        step_time, others = report.step_time, self.others
        self._shared_token_ms = step_time.shared_token_ms

        def streams(requests: int, context_tokens: int) -> tuple[int, int, float]:
            """Those of the whole step, and the own time that the slowest rank's hides."""
            hidden = others.requests - max(others.most_requests - requests, 0)
            context_tokens = max(context_tokens, others.most_context_tokens)
            return requests + others.requests, context_tokens, step_time.own_token_ms * hidden

        decodes, longest, hidden_ms = streams(self.requests, context_tokens)
        self.decode_ms = step_time.decode_step_ms(decodes, longest) - hidden_ms
        """The time of a step without prefill, once every prompt has become a stream."""
        self.ceiling_ms = self._tuning.decode_share_of_gap * gap_ms
        """The most that `decode_ms` may grow to."""
        if self.ceiling_ms < step_time.quiet_ms:
            # Not even one stream meets the target, so there is no sense in rationing them by it.
            self.ceiling_ms = QUIET_STEPS_PER_GAP * step_time.quiet_ms

        # Prompts become streams as the backlog clears, so its steps carry about half of them.
        decodes, longest, hidden_ms = streams(
            (report.decodes + self.requests) // 2, (report.context_tokens + context_tokens) // 2
        )
        self.beside_ms = beside_ms = step_time.beside_prefill_ms(decodes, longest) - hidden_ms
        """The part of a full step that does not go to prefill."""
        planned = headroom(report.step_error)
        # Under a relaxed gap target it is the chunk size that ends a step.
        full_chunk_ms = beside_ms + step_time.chunk_ms(0, report.shape.chunk_size)
        limit_ms = step_limit_ms(gap_ms, step_time.decode_step_ms(decodes, longest) - hidden_ms)
        self.step_ms = min(limit_ms, full_chunk_ms / planned)
        """The time of a step that is full of prefill."""
        spare_ms = max(self.step_ms * planned - beside_ms, least_prefill_ms(step_time, gap_ms))
        self.share = prefill_share(spare_ms, beside_ms)
        """The share of the rank's time that goes to prefill in such steps."""

    def _order_prompts(self, prompts: list[tuple[float, float]], now_ms: float) -> None:
        self.work_ms = busy_ms = 0.0
        self._prompts = prompts
        self.on_time: list[tuple[float, float]] = []
        """(when it is due, ms from now until it is done) for each prompt, by deadline."""
        self.late: list[tuple[float, float]] = []
        """(when it was due, ms that it will take) for each prompt that cannot be on time."""
        for due_ms, work_ms in sorted(prompts):
            self.work_ms += work_ms
            if now_ms + busy_ms + work_ms < due_ms:
                busy_ms += work_ms / self.share
                self.on_time.append((due_ms, busy_ms))
            else:
                self.late.append((due_ms, work_ms / self.share))

    @property
    def largest_work_ms(self) -> float:
        return max([work_ms for _, work_ms in self._prompts], default=0.0)

    def rivals_ms(self, tokens: int) -> float:
        """The experts' time for the prefill that other ranks run beside this much of its own."""
        return self._shared_token_ms * sum([min(n, tokens) for n in self.others.backlogs])

    def effect_on_backlog(self, due_ms: float, takes_ms: float, now_ms: float) -> Effect:
        starts_in_ms = harm = tightest = 0.0
        tuning = self._tuning
        for other_due_ms, done_in_ms in self.on_time:
            if other_due_ms <= due_ms:
                starts_in_ms = done_in_ms
            elif (left_ms := other_due_ms - now_ms) > 0:
                before, after = done_in_ms / left_ms, (done_in_ms + takes_ms) / left_ms
                tightest = max(tightest, after)
                if before >= 1:
                    continue
                after = min(after, 1)
                harm += after**tuning.risk_power - before**tuning.risk_power
                # A long prompt is overtaken hundreds of times. Each must pay for its part of the
                # slack, or the last would find none left.
                seconds = min(done_in_ms / 1000, tuning.most_slack_seconds)
                harm += tuning.slack_cost * seconds * (after - before) / (1 - before)
        return Effect(starts_in_ms, harm, tightest)

    def late_start_ms(self, due_ms: float, takes_ms: float, now_ms: float) -> float:
        """When a late prompt would start: after the on-time ones, unless they have time to lend."""
        starts_in_ms = sum([ms for other_due_ms, ms in self.late if other_due_ms <= due_ms])
        if self.on_time:
            slack_ms = min([due - now_ms - done_in_ms for due, done_in_ms in self.on_time])
            if starts_in_ms + takes_ms > self._tuning.slack_lent * slack_ms:
                starts_in_ms += self.on_time[-1][1]
        return starts_in_ms
