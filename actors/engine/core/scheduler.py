"""vLLM's scheduler, held to the plan that `scheduler.worker.pacer` makes for each step.

vLLM still does the scheduling. This subclass shows it only the prompts that have a chunk in the
plan, and cuts each to its chunk's length.
"""

import copy
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import IterationDetails, SchedulerOutput
from vllm.v1.core.sched.request_queue import FCFSRequestQueue
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from actors.engine.core.drafts import DraftLimit
from actors.engine.core.layout import layout_of
from actors.engine.core.prefixes import HeldPrefixes
from actors.engine.core.prompts import (
    decodes_of,
    each_decode_of,
    prefill_of,
    release_passed_blocks,
    smallest_chunk,
)
from actors.engine.core.steady import Fallback, SteadyDecode
from actors.engine.core.timing import StepClock
from actors.engine.core.waiting import only_planned, waiting_requests
from actors.engine.stats import Tally
from actors.messages import SPAN_TOKENS, Run
from scheduler.messages import Report
from scheduler.targets import DEFAULT_CLASS, Targets
from scheduler.worker import best_effort
from scheduler.worker.best_effort import Work
from scheduler.worker.chunks import Chunk, ChunkKind, Decodes, Prefill, step_shape
from scheduler.worker.kv_space import Room
from scheduler.worker.pacer import Pacer
from scheduler.worker.reports import Reporter


@dataclass(slots=True)
class _Terms:
    prefix_keys: Sequence[int] = ()
    due_ms: float = math.inf
    service_class: str = DEFAULT_CLASS
    best_effort: bool = False


class PacedScheduler(Scheduler):
    running: list[Request]
    max_num_scheduled_tokens: int

    def pace(self, targets: Targets, chunk_size: int, model: str, steady_decode: bool) -> None:
        """Completes the scheduler, whose constructor's arguments are vLLM's to choose."""
        self._layout = layout_of(self)
        span_tokens = SPAN_TOKENS if self.cache_config.enable_prefix_caching else 0
        self.pacer = Pacer(targets, chunk_size, self.block_size, self._layout, span_tokens)
        self._total_blocks = self._count_free_blocks()
        self.reporter = Reporter(self.pacer, model, self._total_blocks, self.max_num_active_reqs)
        self.tally = Tally()
        self._steady = SteadyDecode(self, steady_decode)
        self._clock = StepClock(self.pacer.observe, bool(self.scheduler_config.async_scheduling))
        self._prefixes = HeldPrefixes(self.kv_cache_manager, self.reporter)
        self._drafts = DraftLimit.of(self, self.pacer)
        self._terms: dict[str, _Terms] = {}
        self._allowance: dict[str, int] = {}
        self._passed_over: set[str] = set()
        self._best_effort: set[str] = set()
        self._sitting_out: list[Request] = []
        """The best-effort streams that get no token in the step being scheduled."""

        # The device needs only `iteration_details` to time a step. The statistics that vLLM would
        # gather with them cost a pass over the batch, and nothing here reads them.
        self.observability_config = copy.copy(self.vllm_config.observability_config)
        self.observability_config.enable_logging_iteration_details = False
        self.queued_workload_tally = None
        self.waiting = FCFSRequestQueue()

    def now_ms(self) -> float:
        return time.monotonic() * 1000

    def expect(self, run: Run, arrived_ms: float) -> None:
        """Notes what admission decided about a request that is about to be added."""
        terms = self._terms[run.id] = _Terms(
            run.prefix_keys, math.inf, run.service_class, run.best_effort
        )
        if run.placement is not None:
            terms.due_ms = arrived_ms + run.placement.due_in_ms
            self.pacer.accept(run.placement.grant, arrived_ms)
        self.reporter.received(run.id)

    def report(self, *, draining: bool = False, snapshot: bool = False) -> Report:
        timely, others = self._work(
            [self._prefill(r) for r in (*self._started(), *self._waiters())]
        )
        return self.reporter.report(
            *timely,
            self._count_free_blocks(),
            self.now_ms(),
            best_effort=others,
            draining=draining,
            snapshot=snapshot,
        )

    def add_request(self, request: Request) -> None:
        terms = self._terms.setdefault(request.request_id, _Terms())
        if terms.due_ms == math.inf:
            terms.due_ms = self.pacer.due_ms(request.num_tokens, self.now_ms(), terms.service_class)
        if terms.best_effort:
            self._best_effort.add(request.request_id)
        else:
            self.pacer.arrived(terms.service_class)
        super().add_request(request)

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        now_ms = self.now_ms()
        self.pacer.tick()
        prompts_wait = self._inflight_prefills or self.get_request_counts()[1]
        if prompts_wait:
            self.reporter.news()
        self._sitting_out = []
        plan, prefills = self._plan(now_ms) if prompts_wait or self._best_effort else ([], [])
        if self._drafts:
            self._drafts.update(plan, prefills, now_ms)
        pausing = self._sitting_out and not plan
        steady = Fallback.BEST_EFFORT if pausing else self._steady.schedule(prefilling=bool(plan))
        output = self._schedule_in_full(plan) if isinstance(steady, Fallback) else steady
        chunks = self._settle(plan, output) if plan else []
        if output.total_num_scheduled_tokens:
            if isinstance(steady, Fallback):
                self.tally.fallbacks[steady] += 1
            else:
                self.tally.steady_decode_hits += 1
            self._start_timing(output, chunks, now_ms)
        return output

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        if scheduler_output.total_num_scheduled_tokens:
            self._clock.finished(model_runner_output.iteration_records, self.now_ms())
        taken, rest = self._steady.take_tokens(scheduler_output, model_runner_output)
        by_client: dict[int, EngineCoreOutputs] = super().update_from_output(
            rest, model_runner_output
        )
        for client, outputs in taken.items():
            by_client.setdefault(client, EngineCoreOutputs()).outputs += outputs
        return by_client

    def make_stats(self, *args: Any, **kwargs: Any) -> SchedulerStats | None:
        """Autoscalers read vLLM's count of waiting requests, so it omits best-effort ones."""
        stats = super().make_stats(*args, **kwargs)
        if stats is not None and self._best_effort:
            waiting = sum(request.request_id in self._best_effort for request in self._waiters())
            stats.num_waiting_reqs = max(stats.num_waiting_reqs - waiting, 0)
        return stats

    def _count_free_blocks(self) -> int:
        return self.kv_cache_manager.block_pool.get_num_free_blocks()

    def _started(self) -> list[Request]:
        if not self._inflight_prefills:
            return []
        return [request for request in self.running if request.is_prefill_chunk]

    def _waiters(self) -> list[Request]:
        return waiting_requests(self)

    def _prefill(self, request: Request) -> Prefill:
        terms = self._terms[request.request_id]
        return prefill_of(self, request, terms.due_ms, terms.prefix_keys)

    def _work(self, prefills: list[Prefill]) -> tuple[Work, Work | None]:
        """The requests with a latency target, and the best-effort ones if there are any."""
        if not (ids := self._best_effort):
            return Work(decodes_of(self.running, self._layout), prefills), None
        timely = [request for request in self.running if request.request_id not in ids]
        return (
            Work(decodes_of(timely, self._layout), [p for p in prefills if p.id not in ids]),
            Work(
                each_decode_of(self._best_effort_running(), self._layout),
                [prompt for prompt in prefills if prompt.id in ids],
            ),
        )

    def _best_effort_running(self) -> list[Request]:
        """The streams from the oldest to the newest, and then the half-done prompts."""
        running = [request for request in self.running if request.request_id in self._best_effort]
        return sorted(running, key=lambda request: request.is_prefill_chunk)

    def _plan(self, now_ms: float) -> tuple[list[Chunk], Sequence[Prefill]]:
        """This step's chunks, and the prompts with a deadline that were weighed."""
        pacer = self.pacer
        for request in self._started():
            release_passed_blocks(self, request)
        timely, others, room = self._survey()
        while (
            others
            and best_effort.must_preempt(pacer, timely, others.decodes.requests, room)
            and self._preempt_best_effort()
        ):
            timely, others, room = self._survey()
        plan = pacer.plan(timely.decodes, room, timely.prefills, now_ms)
        if others and not self._sitting_out:
            filling = best_effort.fill(
                pacer, timely, plan, others, room, self._total_blocks, now_ms
            )
            plan += filling.chunks
            self._sitting_out = self._best_effort_running()[
                filling.streams : others.decodes.requests
            ]
        if plan:
            self.tally.granted_tokens += pacer.granted_tokens(timely.decodes, now_ms)
        else:
            self._passed_over.clear()
        return plan, timely.prefills

    def _survey(self) -> tuple[Work, Work | None, Room]:
        """The requests that could run in this step, and the room that there is for prompts."""
        free_blocks, prefills = self._count_free_blocks(), []
        for request in (*self._started(), *self._waiters()):
            can_start = self._can_start(request)
            prompt = self._prefill(request)
            if can_start and prompt.id not in self._passed_over:
                prefills.append(prompt)
            elif prompt.started:
                free_blocks -= self.pacer.reservations.to_finish(prompt)
        timely, others = self._work(prefills)
        free_sequences = self.max_num_active_reqs - len(self.running)
        budget_tokens = self.max_num_scheduled_tokens - timely.decodes.tokens
        return timely, others, Room(free_blocks, free_sequences, budget_tokens)

    def _preempt_best_effort(self) -> bool:
        """Preempts the newest best-effort request, as vLLM would. Says whether there was one."""
        running = self._best_effort_running()
        if not running:
            return False
        victim = running[-1]
        if not self._request_blocks_can_be_freed(victim):
            # A step in flight holds its blocks. Left out of this one, it can go in the next.
            self._sitting_out = running
            return False
        self.running.remove(victim)
        self._preempt_request(victim, time.monotonic(), drop_stale_output=self.requires_kv_delivery)
        return True

    def _can_start(self, request: Request) -> bool:
        """The conditions on which vLLM's own waiting loop passes over a request."""
        awaits_output = request.num_stale_output_tokens and not request.drop_stale_output
        return self._handle_blocked_waiting_request(request) and not awaits_output

    def _schedule_in_full(self, plan: list[Chunk]) -> SchedulerOutput:
        place = {chunk.id: index for index, chunk in enumerate(plan)}
        if started := self._started():
            # Decodes first, and the least urgent prompt last, where vLLM looks to preempt.
            started.sort(key=lambda request: place.get(request.request_id, len(plan)))
            self.running = [r for r in self.running if not r.is_prefill_chunk] + started
        if self._best_effort:
            # Before even that, vLLM should preempt the newest best-effort request.
            self.running.sort(key=lambda request: request.request_id in self._best_effort)
        held_back = *started, *self._waiters(), *self._sitting_out
        self._allowance = {request.request_id: 0 for request in held_back}
        for chunk in plan:
            least = smallest_chunk(self, self.requests[chunk.id], chunk.start)
            self._allowance[chunk.id] = max(chunk.tokens, least)

        with only_planned(self, place):
            return super().schedule()

    def _settle(self, plan: list[Chunk], output: SchedulerOutput) -> list[Chunk]:
        """The chunks as vLLM scheduled them, which may be shorter than planned, or missing."""
        starts = {request.req_id for request in output.scheduled_new_reqs}
        chunks = []
        for planned in plan:
            tokens = output.num_scheduled_tokens.get(planned.id)
            if tokens is None:
                continue
            request, first = self.requests[planned.id], planned.id in starts
            end = request.num_computed_tokens
            kind = ChunkKind.FIRST if first else ChunkKind.EXTEND
            encoded = output.scheduled_encoder_inputs.get(planned.id, ())
            chunk = planned._replace(
                kind=kind if request.is_prefill_chunk else ChunkKind.LAST,
                start=end - tokens,
                tokens=tokens,
                encoder_tokens=sum(map(request.get_num_encoder_embeds, encoded)),
            )
            chunks.append(chunk)
            self.tally.count(chunk, first)
            keys = self._terms[planned.id].prefix_keys
            self._prefixes.computed(request, keys, 0 if first else chunk.start, end)
        if chunks:
            self._passed_over.clear()
        else:
            # vLLM has its own reasons to refuse a chunk, such as a full encoder cache. Offering
            # the budget to the same prompts again could starve the one that they are waiting for.
            self._passed_over.update(chunk.id for chunk in plan)
        return chunks

    def _start_timing(self, output: SchedulerOutput, chunks: list[Chunk], now_ms: float) -> None:
        context_tokens = sum(output.scheduled_cached_reqs.num_computed_tokens)
        if chunks:
            continuing = set(output.scheduled_cached_reqs.req_ids)
            context_tokens -= sum(chunk.start for chunk in chunks if chunk.id in continuing)
        decodes = Decodes(
            len(output.num_scheduled_tokens) - len(chunks),
            context_tokens,
            draft_tokens=sum(map(len, output.scheduled_spec_decode_tokens.values())),
        )
        shape = step_shape(decodes, chunks)
        self._clock.started(shape, now_ms)
        output.iteration_details = IterationDetails(
            num_prefill_requests=len(chunks),
            num_prefill_tokens=shape.prefill_tokens,
            num_decode_requests=decodes.requests,
            num_decode_tokens=output.total_num_scheduled_tokens - shape.prefill_tokens,
        )

    def _clamp(self, request: Request, computed_tokens: int, tokens: int) -> int:
        allowed = self._allowance.get(request.request_id)
        if allowed is None or (allowed and request.num_tokens - computed_tokens <= allowed):
            return tokens
        return min(tokens, allowed)

    # Both of vLLM's loops pass each request's token count through this hook; 0 skips the request.
    def _reserve_prefill_lookahead(self, request: Request, computed: int, tokens: int) -> int:
        tokens = self._clamp(request, computed, tokens)
        return super()._reserve_prefill_lookahead(request, computed, tokens)

    # The next two run before that hook, and must not act on tokens that it will take away.
    def _try_schedule_encoder_inputs(
        self, request: Request, computed: int, tokens: int, *args: Any, **kwargs: Any
    ) -> Any:
        tokens = self._clamp(request, computed, tokens)
        return super()._try_schedule_encoder_inputs(request, computed, tokens, *args, **kwargs)

    def _mamba_block_aligned_split(self, request: Request, tokens: int, *cached: int) -> int:
        tokens = self._clamp(request, request.num_computed_tokens + sum(cached), tokens)
        # vLLM ends a chunk within a block only if a whole block would not fit the step's budget.
        # For this request, the budget is its chunk.
        budget, self.max_num_scheduled_tokens = self.max_num_scheduled_tokens, tokens
        tokens = super()._mamba_block_aligned_split(request, tokens, *cached)
        self.max_num_scheduled_tokens = budget
        return tokens

    # vLLM calls this until a request's grammar has compiled, and changes its status when it has.
    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        compiling = request.status == RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
        ready = super()._handle_blocked_waiting_request(request)
        if ready and compiling:
            # A request from a lost worker is part of the way through its grammar.
            self.structured_output_manager.accept_tokens(request, list(request.output_token_ids))
        return ready

    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        if request.request_id in self._best_effort:
            self.tally.best_effort_preemptions += 1
        else:
            self.pacer.preempted()
            self.tally.preemptions += 1
        self._steady.forget(request)
        super()._preempt_request(request, *args, **kwargs)

    # Every request ends here, however it ends.
    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        terms = self._terms.pop(request.request_id)
        if terms.best_effort:
            self._best_effort.remove(request.request_id)
        else:
            self.pacer.left(terms.service_class)
        self._steady.forget(request)
        self.reporter.news()
        self._passed_over.discard(request.request_id)
        return super()._free_request(request, *args, **kwargs)


class AsyncPacedScheduler(PacedScheduler, AsyncScheduler):
    pass
