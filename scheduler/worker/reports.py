"""What a worker tells admission, and when."""

import math
from collections.abc import Sequence

from scheduler.messages import NO_PROMPT_TOKENS, AdapterLoad, Grant, PromptTokens, Report, Shape
from scheduler.tuning import TUNING
from scheduler.worker.best_effort import Work, load_of
from scheduler.worker.chunks import Decodes, Prefill
from scheduler.worker.held_keys import HeldKeys
from scheduler.worker.pacer import Pacer
from scheduler.worker.sharing import without_shared_work


class Reporter:
    """Gathers what has changed on a replica since its last report."""

    def __init__(
        self,
        pacer: Pacer,
        model: str,
        total_blocks: int,
        max_sequences: int,
        context_length: int | None = None,
        host_tokens: int = 0,
        load_token_ms: float = 0.0,
    ) -> None:
        self._pacer = pacer
        self._model = model
        self._shape = Shape(
            pacer.chunk_size,
            pacer.block_size,
            total_blocks,
            max_sequences,
            kv_layout=pacer.reservations.layout,
            caches_prefixes=pacer.span_tokens > 0,
            context_length=context_length,
            host_tokens=host_tokens,
            load_token_ms=load_token_ms,
        )
        self.keys = HeldKeys(has_host_cache=host_tokens > 0)
        self._sequence = 0
        self._received: list[str] = []
        self._answered: Grant | None = None
        self._reported_ms = -math.inf
        self._has_news = False

    def news(self) -> None:
        """A prompt is waiting or a request has ended, so the last report is going stale."""
        self._has_news = True

    @property
    def next_report_ms(self) -> float:
        every_ms = TUNING.busy_report_ms if self._has_news else TUNING.steady_report_ms
        return self._reported_ms + every_ms

    def is_due(self, now_ms: float, *, idle: bool) -> bool:
        """Ask after each step. An idle worker asks after each message, and `idle_report_ms`."""
        return idle or now_ms >= self.next_report_ms

    def received(self, ticket_id: str) -> None:
        self._received.append(ticket_id)

    def report(
        self,
        decodes: Decodes,
        prefills: Sequence[Prefill],
        free_blocks: int,
        now_ms: float,
        *,
        best_effort: Work | None = None,
        adapters: AdapterLoad | None = None,
        prompt_tokens: PromptTokens = NO_PROMPT_TOKENS,
        draining: bool = False,
        snapshot: bool = False,
    ) -> Report:
        """The next report. The first is a snapshot, as is one that a grant has asked for."""
        pacer, step_time = self._pacer, self._pacer.timer.step_time
        asked = pacer.grant is not None and pacer.grant.wants_snapshot
        snapshot = snapshot or not self._sequence or (asked and pacer.grant is not self._answered)
        self._answered = pacer.grant
        prefills = without_shared_work(prefills, pacer.span_tokens, pacer.block_size)
        self._sequence += 1
        self._reported_ms, self._has_news = now_ms, False
        report = Report(
            sequence=self._sequence,
            model=self._model,
            shape=self._shape,
            step_time=step_time,
            step_error=pacer.timer.error,
            free_blocks=free_blocks,
            reserved_blocks=pacer.reserved_blocks(decodes),
            running=decodes.requests + len(prefills),
            decodes=decodes.requests,
            context_tokens=decodes.context_tokens,
            backlog_tokens=sum([prompt.remaining_tokens for prompt in prefills]),
            backlog_blocks=sum(map(pacer.reservations.to_finish, prefills)),
            backlog=[
                (p.due_ms - now_ms, step_time.chunk_ms(p.computed_tokens, p.remaining_tokens))
                for p in prefills
            ],
            reserve_ratio=pacer.reservations.ratio,
            missing_gap=pacer.missing_gap(decodes),
            draining=draining,
            received=self._received,
            prefixes=self.keys.cached.take(snapshot),
            on_device=self.keys.on_device.take(snapshot),
            in_use=self.keys.in_use.take(snapshot),
            classes=dict(pacer.classes),
            best_effort=load_of(pacer, best_effort) if best_effort else None,
            adapters=adapters,
            prompt_tokens=prompt_tokens,
            rank=pacer.rank,
        )
        self._received = []
        return report
