"""Holds vLLM's speculative decoding to the draft length that the pacer chooses."""

from collections.abc import Sequence

from vllm.v1.core.sched.scheduler import Scheduler

from actors.engine.core.prompts import decodes_of
from scheduler.tuning import TUNING
from scheduler.worker.chunks import Chunk, ChunkKind, Prefill
from scheduler.worker.pacer import Pacer


class DraftLimit:
    """Holds one of vLLM's look-ups for each draft length, and puts the chosen one in force.

    Relies on vLLM reading `dynamic_sd_lookup[batch size]` as it schedules a step. That is how many
    tokens the step drafts, and so how many the next step verifies.
    """

    def __init__(self, scheduler: Scheduler, pacer: Pacer) -> None:
        self._scheduler = scheduler
        self._pacer = pacer
        longest, most_streams = scheduler.num_spec_tokens, scheduler.max_num_running_reqs
        if users := scheduler.dynamic_sd_lookup:
            # With a schedule of the user's, the drafter has CUDA graphs only for the lengths in it.
            # Lengths 0 and 1 need no graph of their own.
            lengths = {0, 1, *users}
        else:
            users, lengths = [longest] * (most_streams + 1), set(range(longest + 1))
        self._lookups = {length: [min(length, most) for most in users] for length in lengths}
        self._streams = 0
        self._stale_at_step = 0

    @classmethod
    def of(cls, scheduler: Scheduler, pacer: Pacer) -> "DraftLimit | None":
        """None without drafts, or for ranks that step together, which must all draft alike."""
        alone = pacer.timer.ranks == 1
        return cls(scheduler, pacer) if scheduler.num_spec_tokens and alone else None

    def update(self, plan: Sequence[Chunk], prefills: Sequence[Prefill], now_ms: float) -> None:
        """Call before each step is scheduled, with its plan and the prompts that were weighed."""
        scheduler = self._scheduler
        streams, step = len(scheduler.running), scheduler.current_step
        if not plan and streams == self._streams and step < self._stale_at_step:
            return
        self._streams = streams
        self._stale_at_step = step + (1 if plan else TUNING.draft_review_steps)

        ending = {chunk.id for chunk in plan if chunk.kind is ChunkKind.LAST}
        joining = [prompt.tokens for prompt in prefills if prompt.id in ending]
        decodes = decodes_of(scheduler.running, layout=None)
        next_decodes = decodes._replace(
            requests=decodes.requests + len(joining),
            context_tokens=decodes.context_tokens + sum(joining),
        )
        # With nothing planned, the prompts are waiting for KV blocks, which drafts free sooner.
        backlog = [prompt for prompt in prefills if prompt.id not in ending] if plan else []
        length = self._pacer.draft_length(self._lookups, next_decodes, backlog, now_ms)
        scheduler.dynamic_sd_lookup = self._lookups[length]
