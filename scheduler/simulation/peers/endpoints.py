"""Replicas as a router sees them: each rank is an endpoint, and what it says of itself is old."""

import math
from collections import deque
from typing import Any

from scheduler.prefix_keys import common_spans
from scheduler.simulation.engine import SimulatedEngine
from scheduler.simulation.job import Job
from scheduler.simulation.peers.routers import Option
from scheduler.simulation.replica import SimulatedReplica


class LaggingReplica:
    """A replica that runs `REPORT_DELAY_MS` behind its router."""

    def __init__(self, replica: SimulatedReplica[Any], first: int, slowness: float) -> None:
        """`first` is the number of its first endpoint."""
        self._replica = replica
        self.endpoints = [
            Endpoint(self, engine, Option(number, slowness=slowness))
            for number, engine in enumerate(replica.ranks, first)
        ]
        self.next_event_ms = math.inf

    def run_until(self, until_ms: float) -> None:
        replica, endpoints = self._replica, self.endpoints
        alone = endpoints[0] if len(endpoints) == 1 else None
        while (now_ms := self.next_event_ms) < until_ms:
            if replica.stepping:
                if alone and not alone.engine.chunks and not alone.inbox:
                    alone.engine.skip_decode_steps(until_ms)
                    self.next_event_ms = now_ms = alone.engine.step_ends_ms
                    if now_ms >= until_ms:
                        break
                replica.end_step()
            for endpoint in endpoints:
                while endpoint.inbox and endpoint.inbox[0][0] <= now_ms:
                    endpoint.engine.add(endpoint.inbox.popleft()[1])
            if replica.has_requests:
                self.next_event_ms = replica.begin_step(now_ms)
            else:
                sent_ms = [endpoint.inbox[0][0] for endpoint in endpoints if endpoint.inbox]
                self.next_event_ms = min(sent_ms, default=math.inf)
        for endpoint in endpoints:
            endpoint.measure_load()


class Endpoint:
    def __init__(self, replica: LaggingReplica, engine: SimulatedEngine, option: Option) -> None:
        self.engine = engine
        self.kv_tokens = engine.profile.kv_tokens
        self.only_class = engine.profile.only_class
        self.option = option
        """Its load is kept up to date, so that routing a request need not work it out again."""
        self.inbox: deque[tuple[float, Job]] = deque()
        self._replica = replica

    def receive(self, job: Job, now_ms: float) -> None:
        job.computed = self.option.cached_tokens
        self.inbox.append((now_ms, job))
        self.option.requests += 1
        self.option.backlog_tokens += self.option.new_tokens
        if self._replica.next_event_ms == math.inf:
            self._replica.next_event_ms = now_ms

    def prompts(self) -> list[Job]:
        engine, sent = self.engine, [job for _, job in self.inbox]
        return [*engine.prefilling, *engine.loading, *engine.waiting, *sent]

    def look_for(self, adapter: int) -> None:
        in_use = {job.request.adapter for job in (*self.engine.decoding, *self.prompts())} - {0}
        self.option.has_adapter = adapter in in_use
        self.option.has_adapter_slot = len(in_use) < self.engine.profile.adapter_slots

    def measure_load(self) -> None:
        engine, option = self.engine, self.option
        option.requests, option.context_tokens = len(engine.decoding), engine.context_tokens
        option.backlog_tokens, option.waiting = 0, len(engine.waiting)
        option.cache_use = 1 - engine.cache.free_blocks / engine.cache.total_blocks
        if engine.prefilling or engine.loading or engine.waiting or self.inbox:
            for job in self.prompts():
                if job.best_effort and not job.computed:
                    continue  # Any other request goes before it.
                option.requests += 1
                option.backlog_tokens += job.tokens - job.computed
            # A chunk counts as computed once it is scheduled, but a router learns of it at the end.
            for _, tokens in engine.chunks if engine.stepping else ():
                option.backlog_tokens += tokens

    def cached_tokens(self, job: Job) -> int:
        """In either tier, or about to be put there by a prompt that went before."""
        cache, keys = self.engine.cache, job.request.prefix_keys
        if not keys:
            return job.request.cached_tokens
        spans = cache.cached_spans(keys)
        if host := self.engine.host:
            spans = max(
                spans, cache.further(keys, spans, job.tokens, host.held)[1] // cache.span_tokens
            )
        for other in self.prompts():
            spans = common_spans(keys, other.request.prefix_keys, spans)
        return min(spans * cache.span_tokens, job.tokens - 1)
