"""Shows a scheduler's requests to the pure policy, and brings back its plan for each step."""

import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from actors.engine.core.adapters import Adapters, adapter_of
from actors.engine.core.host_cache.keeper import HostKeeper
from actors.engine.core.prompts import (
    Alike,
    decodes_of,
    each_decode_of,
    prefill_of,
    release_passed_blocks,
    started_prompts,
)
from actors.engine.core.waiting import waiting_requests
from scheduler.messages import NO_SESSION, AdapterLoad, SessionHint
from scheduler.targets import DEFAULT_CLASS
from scheduler.worker.best_effort import Work
from scheduler.worker.chunks import Chunk, Decodes, Prefill
from scheduler.worker.kv_space import Room
from scheduler.worker.pacer import Pacer
from scheduler.worker.planning import Survey, plan_step


@dataclass(slots=True)
class Terms:
    """What the gateway and admission have said about a request."""

    prefix_keys: Sequence[int] = ()
    due_ms: float = math.inf
    service_class: str = DEFAULT_CLASS
    best_effort: bool = False
    hint: SessionHint = NO_SESSION


class StepPlan(NamedTuple):
    chunks: Sequence[Chunk] = ()
    sitting_out: Sequence[Request] = ()
    """The best-effort streams that get no token."""
    timely: Work = Work(Decodes(), ())
    """The requests with a latency target that were weighed."""


class StepPlanner:
    """Holds the terms of every request that its scheduler has."""

    def __init__(
        self, scheduler: Scheduler, pacer: Pacer, adapters: Adapters | None, host: HostKeeper | None
    ) -> None:
        self._adapters = adapters
        self._host = host
        self.terms: dict[str, Terms] = {}
        self.best_effort: set[str] = set()
        self.passed_over: set[str] = set()
        """Prompts whose chunks vLLM has just refused. The next plan leaves them out."""
        self._scheduler = scheduler
        self._pacer = pacer
        self._layout = pacer.reservations.layout
        self.total_blocks = self.free_blocks

    @property
    def free_blocks(self) -> int:
        cache = self._scheduler.kv_cache_manager
        # An encoder has no cache. Its requests take no blocks, out of a nominal one.
        return int(cache.block_pool.get_num_free_blocks()) if cache.num_kv_cache_groups else 1

    def adapter_load(self) -> AdapterLoad | None:
        if self._adapters is None:
            return None
        requests = self._scheduler.requests.items()
        in_use = (adapter_of(request) for id, request in requests if id not in self.best_effort)
        return self._adapters.cache.report(in_use)

    def add(self, request: Request, now_ms: float) -> None:
        terms = self.terms.setdefault(request.request_id, Terms())
        if terms.due_ms == math.inf:
            terms.due_ms = self._pacer.due_ms(request.num_tokens, now_ms, terms.service_class)
        if terms.best_effort:
            self.best_effort.add(request.request_id)
        else:
            self._pacer.arrived(terms.service_class)

    def remove(self, request: Request) -> None:
        terms = self.terms.pop(request.request_id)
        self.passed_over.discard(request.request_id)
        if terms.best_effort:
            self.best_effort.remove(request.request_id)
        else:
            self._pacer.left(terms.service_class)

    def prefix_keys_of(self, request_id: str) -> Sequence[int]:
        """Empty for a request that has ended."""
        return terms.prefix_keys if (terms := self.terms.get(request_id)) else ()

    def all_work(self) -> tuple[Work, Work | None]:
        """The requests with a latency target, and the best-effort ones if there are any."""
        alike: Alike = {}
        return self._divide([self._prefill(request, alike) for request in self._prompts()])

    def plan(self, now_ms: float) -> StepPlan:
        """This may preempt best-effort requests."""
        for request in started_prompts(self._scheduler):
            release_passed_blocks(self._scheduler, request)
        chunks, streams, (timely, others, room, _) = plan = plan_step(self._pacer, self, now_ms)
        if self._host:
            self._host.wanted_blocks = plan.wanted_blocks(self._pacer)
        sitting_out = []
        if others:
            sitting_out = self._best_effort_running()[streams : others.decodes.requests]
        if self._adapters is not None:
            planned = [self._scheduler.requests[chunk.id] for chunk in chunks]
            needed = room.adapters.union(map(adapter_of, planned))
            loads = self._adapters.cache.loads
            loaded = [self._adapters.load(request, needed) for request in planned]
            # The copy to the device takes the time that this step's chunks would have had.
            has_copied = self._adapters.cache.loads > loads
            chunks = [] if has_copied else list(itertools.compress(chunks, loaded))
        if not chunks:
            self.passed_over.clear()
        return StepPlan(chunks, sitting_out, timely)

    def _prompts(self) -> list[Request]:
        return [*started_prompts(self._scheduler), *waiting_requests(self._scheduler)]

    def _prefill(self, request: Request, alike: Alike) -> Prefill:
        terms = self.terms[request.request_id]
        return prefill_of(self._scheduler, request, terms.due_ms, terms.prefix_keys, alike)

    def _divide(self, prefills: list[Prefill]) -> tuple[Work, Work | None]:
        running = self._scheduler.running
        if not (ids := self.best_effort):
            return Work(decodes_of(running, self._layout), prefills), None
        timely = decodes_of([r for r in running if r.request_id not in ids], self._layout)
        others = each_decode_of(self._best_effort_running(), self._layout)
        return (
            Work(timely, [prompt for prompt in prefills if prompt.id not in ids]),
            Work(others, [prompt for prompt in prefills if prompt.id in ids]),
        )

    def _best_effort_running(self) -> list[Request]:
        """The streams from the oldest to the newest, and then the half-done prompts."""
        running = [r for r in self._scheduler.running if r.request_id in self.best_effort]
        return sorted(running, key=lambda request: request.is_prefill_chunk)

    def survey(self) -> Survey:
        scheduler, free_blocks, prefills = self._scheduler, self.free_blocks, []
        alike: Alike = {}
        for request in self._prompts():
            can_start = self._can_start(request)
            prompt = self._prefill(request, alike)
            if can_start and prompt.id not in self.passed_over:
                prefills.append(prompt)
            elif prompt.started and prompt.id not in self.best_effort:
                free_blocks -= self._pacer.reservations.to_finish(prompt)
        timely, others = self._divide(prefills)
        free_sequences = scheduler.max_num_active_reqs - len(scheduler.running)
        budget_tokens = scheduler.max_num_scheduled_tokens - timely.decodes.tokens
        unsaved_blocks = self._host.unsaved_blocks if self._host else 0
        room = Room(free_blocks, free_sequences, budget_tokens, unsaved_blocks=unsaved_blocks)
        if self._adapters is not None:
            running = frozenset(map(adapter_of, scheduler.running)) - {0}
            room = room._replace(adapters=running, adapter_slots=self._adapters.cache.slots)
        return Survey(timely, others, room, bool(others and self._best_effort_running()))

    def _can_start(self, request: Request) -> bool:
        """The conditions on which vLLM's own waiting loop passes over a request."""
        if self._adapters is not None and not self._adapters.is_ready(request):
            return False
        awaits_output = request.num_stale_output_tokens and not request.drop_stale_output
        return self._scheduler._handle_blocked_waiting_request(request) and not awaits_output

    def preempt_best_effort(self) -> bool:
        """Relies on the same private calls with which vLLM's `schedule` preempts."""
        scheduler, request = self._scheduler, self._best_effort_running()[-1]
        if not scheduler._request_blocks_can_be_freed(request):
            return False
        scheduler.running.remove(request)
        scheduler._preempt_request(
            request, time.monotonic(), drop_stale_output=scheduler.requires_kv_delivery
        )
        return True
