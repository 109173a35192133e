"""vLLM's scheduler, held to the plan that `scheduler.worker.pacer` makes for each step.

vLLM still does the scheduling. This subclass shows it only the prompts that have a chunk in the
plan, and cuts each to its chunk's length.
"""

import copy
import math
import time
from collections.abc import Sequence
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import IterationDetails, SchedulerOutput
from vllm.v1.core.sched.request_queue import FCFSRequestQueue
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from actors.common.messages import SPAN_TOKENS, Run
from actors.engine.core.adapters import Adapters
from actors.engine.core.drafts import DraftLimit
from actors.engine.core.heard.listener import Listener
from actors.engine.core.host_cache.keeper import HostKeeper
from actors.engine.core.layout import layout_of
from actors.engine.core.planning import StepPlan, StepPlanner, Terms
from actors.engine.core.prefixes import HeldPrefixes
from actors.engine.core.prompts import smallest_chunk, started_prompts
from actors.engine.core.stats import Tally
from actors.engine.core.steady import Fallback, SteadyDecode
from actors.engine.core.timing import StepClock
from actors.engine.core.waiting import only_planned, waiting_requests
from scheduler.messages import Report
from scheduler.targets import Targets
from scheduler.worker.chunks import Chunk, ChunkKind, Decodes, step_shape
from scheduler.worker.lockstep.pacer import RankPacer
from scheduler.worker.pacer import Pacer
from scheduler.worker.planning import Survey
from scheduler.worker.reports import Reporter

ONLY_DECODES = StepPlan()


class PacedScheduler(Scheduler):
    running: list[Request]
    max_num_scheduled_tokens: int
    listener: Listener | None = None

    def pace(
        self,
        targets: Targets,
        chunk_size: int,
        model: str,
        steady_decode: bool,
        adapters: Adapters | None = None,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        """Completes the scheduler, whose constructor's arguments are vLLM's to choose."""
        span_tokens = SPAN_TOKENS if self.cache_config.enable_prefix_caching else 0
        terms = targets, chunk_size, self.block_size, layout_of(self), span_tokens
        self.pacer: Pacer = RankPacer(rank, ranks, *terms) if ranks > 1 else Pacer(*terms)
        self.host_cache = host = HostKeeper.of(self)
        self._planner = planner = StepPlanner(self, self.pacer, adapters, host)
        self.adapters = adapters
        # An input to a pooling model may fill the context, since it has no output.
        longest = self.max_model_len + (self.vllm_config.model_config.runner_type == "pooling")
        sizes = planner.total_blocks, self.max_num_active_reqs, longest
        loads = (host.tokens, host.load_token_ms) if host else (0, 0.0)
        self.reporter = Reporter(self.pacer, model, *sizes, *loads)
        if host:
            host.reported, host.prefix_keys_of = self.reporter.keys, planner.prefix_keys_of
        self.tally = Tally()
        self._steady = SteadyDecode(self, steady_decode)
        self.clock = StepClock(self.pacer.observe, bool(self.scheduler_config.async_scheduling))
        self._prefixes = HeldPrefixes(self.kv_cache_manager, self.reporter.keys)
        self._drafts = DraftLimit.of(self, self.pacer)
        self._allowance: dict[str, int] = {}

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
        terms = Terms(run.prefix_keys, math.inf, run.service_class, run.best_effort)
        self._planner.terms[run.id] = terms
        if run.placement is not None:
            terms.due_ms = arrived_ms + run.placement.due_in_ms
            terms.hint = run.placement.hint
            if self.host_cache:
                self.host_cache.arrived(terms.hint, arrived_ms)
            self.pacer.accept(run.placement.grant, arrived_ms)
        self.reporter.received(run.id)

    def report(self, *, draining: bool = False, snapshot: bool = False) -> Report:
        timely, others = self._planner.all_work()
        return self.reporter.report(
            *timely,
            self._planner.free_blocks,
            self.now_ms(),
            best_effort=others,
            adapters=self._planner.adapter_load(),
            prompt_tokens=self.tally.prompt_tokens,
            draining=draining,
            snapshot=snapshot,
        )

    def survey(self) -> Survey | None:
        """None if there is no request."""
        return self._planner.survey() if self.has_unfinished_requests() else None

    def add_request(self, request: Request) -> None:
        self._planner.add(request, self.now_ms())
        self.reporter.keys.arrived(self._planner.prefix_keys_of(request.request_id))
        super().add_request(request)

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        now_ms = self.now_ms()
        self.pacer.tick()
        if prompts_wait := self._inflight_prefills or self.get_request_counts()[1]:
            self.reporter.news()
        needs_a_plan = prompts_wait or self._planner.best_effort
        plan = self._planner.plan(now_ms) if needs_a_plan else ONLY_DECODES
        if plan.chunks:
            if self.adapters is not None:
                now_ms = self.now_ms()  # A load is no part of the step's own time.
            self.tally.granted_tokens += self.pacer.granted_tokens(plan.timely.decodes, now_ms)
        if self._drafts:
            self._drafts.update(plan.chunks, plan.timely.prefills, now_ms)
        if plan.sitting_out and not plan.chunks:
            steady: SchedulerOutput | Fallback = Fallback.BEST_EFFORT
        else:
            steady = self._steady.schedule(prefilling=bool(plan.chunks))
        planned_ms = self.now_ms()
        output = self._schedule_in_full(plan) if isinstance(steady, Fallback) else steady
        chunks = self._settle(plan.chunks, output) if plan.chunks else []
        if chunks:
            new = {prompt.id for prompt in plan.timely.prefills if not prompt.started}
            if cached := sum(chunk.start for chunk in chunks if chunk.id in new):
                self.pacer.attached(cached, self.now_ms() - planned_ms)
        if chunks and self.listener:
            self.listener.mark(output, chunks)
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
            self.clock.finished(model_runner_output.iteration_records, self.now_ms())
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
        if stats is not None and (ids := self._planner.best_effort):
            waiting = sum(request.request_id in ids for request in waiting_requests(self))
            stats.num_waiting_reqs = max(stats.num_waiting_reqs - waiting, 0)
        return stats

    def _schedule_in_full(self, plan: StepPlan) -> SchedulerOutput:
        place = {chunk.id: index for index, chunk in enumerate(plan.chunks)}
        # vLLM preempts from the end. So decodes go first, then prompts by urgency, and then
        # best-effort requests in the same order.
        if started := started_prompts(self):
            started.sort(key=lambda request: place.get(request.request_id, len(place)))
            self.running = [r for r in self.running if not r.is_prefill_chunk] + started
        if ids := self._planner.best_effort:
            self.running.sort(key=lambda request: request.request_id in ids)
        held_back = *started, *waiting_requests(self), *plan.sitting_out
        self._allowance = {request.request_id: 0 for request in held_back}
        for chunk in plan.chunks:
            least = smallest_chunk(self, self.requests[chunk.id], chunk.start)
            self._allowance[chunk.id] = max(chunk.tokens, least)

        with only_planned(self, place):
            return super().schedule()

    def _settle(self, plan: Sequence[Chunk], output: SchedulerOutput) -> list[Chunk]:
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
            self.tally.count(chunk, request if first else None)
            terms = self._planner.terms[planned.id]
            self._prefixes.computed(request, terms.prefix_keys, 0 if first else chunk.start, end)
            if first and self.host_cache:
                self.host_cache.began(request, terms.hint, chunk.start)
        if chunks:
            self._planner.passed_over.clear()
        else:
            # vLLM has its own reasons to refuse a chunk, such as a full encoder cache. Offering
            # the budget to the same prompts again could starve the one that they are waiting for.
            self._planner.passed_over.update(chunk.id for chunk in plan)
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
        self.pacer.ran(shape)
        self.clock.started(shape, now_ms)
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
        if request.request_id in self._planner.best_effort:
            self.tally.best_effort_preemptions += 1
        else:
            self.pacer.preempted()
            self.tally.preemptions += 1
        self._release(request)
        super()._preempt_request(request, *args, **kwargs)

    # Every request ends here, however it ends.
    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self._release(request)
        self.reporter.keys.left(self._planner.prefix_keys_of(request.request_id))
        self._planner.remove(request)
        self.reporter.news()
        return super()._free_request(request, *args, **kwargs)

    def _release(self, request: Request) -> None:
        """Its blocks are about to be freed."""
        self._steady.forget(request)
        if self.host_cache:
            hint = self._planner.terms[request.request_id].hint
            self.host_cache.ending(request, hint, self.now_ms())


class AsyncPacedScheduler(PacedScheduler, AsyncScheduler):
    pass
