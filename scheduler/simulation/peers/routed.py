"""A fleet behind a router: the peers, and Paceline's workers without its admission."""

import math
import random
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from scheduler.simulation.endless import EndlessRun
from scheduler.simulation.host_caches import StockHostTier
from scheduler.simulation.job import Job
from scheduler.simulation.judging.scoring import Judge
from scheduler.simulation.peers.endpoints import Endpoint, LaggingReplica
from scheduler.simulation.peers.routers import ROUTERS, Option
from scheduler.simulation.peers.stock import StockEngine, StockReplica, StockSettings
from scheduler.simulation.replica import PacedReplica, SimulatedReplica
from scheduler.simulation.sessions import SessionWorkload
from scheduler.simulation.workload import REPORT_DELAY_MS, Profile, Workload, fastest
from scheduler.targets import Targets, yardstick_ms

HostKind = Literal["default", "lazy", "shared"]
# A sticky router counts a session against its replica for this long after its last turn.
LIVE_SESSION_MS = 300_000.0


@dataclass(frozen=True)
class Routed:
    """A router and its settings."""

    router: str
    stock: Mapping[str, StockSettings] = field(default_factory=dict)
    """By profile name. A profile that is left out runs Paceline's worker."""
    queue_above_tokens: int | None = None
    """Holds requests while every replica has more prefill than this, as Dynamo can."""
    weighted: bool = False
    """Weighs load by each device's speed."""
    fastest_only: bool = False
    """Leaves the slower devices unused."""
    host_cache: HostKind = "default"
    """How the fleet's host caches are run: as vLLM's two kinds, or as one pool for all replicas."""

    def __str__(self) -> str:
        parts = [self.router, *(f"{name}: {settings}" for name, settings in self.stock.items())]
        if self.queue_above_tokens is not None:
            parts.append(f"queues above {self.queue_above_tokens} tokens")
        if self.weighted:
            parts.append("weighted by speed")
        if self.fastest_only:
            parts.append("fastest devices alone")
        if self.host_cache != "default":
            parts.append(f"{self.host_cache} host cache")
        return "; ".join(parts)

    def run(
        self,
        workload: Workload | SessionWorkload,
        fleet: Sequence[Profile],
        targets: Targets,
        score: Judge,
        seed: int,
    ) -> None:
        best = fastest(fleet)
        replicas: list[LaggingReplica] = []
        in_use = (p for p in fleet if p == best or p.only_class or not self.fastest_only)
        pool_blocks = sum(p.ranks * (p.host_tokens // p.block_size) for p in fleet)
        pool, endpoints = StockHostTier(pool_blocks, lazy=False), 0
        for n, profile in enumerate(in_use):
            common = profile, workload.span_tokens, score, seed * len(fleet) + n
            if settings := self.stock.get(profile.name):
                hosts = [self._host(profile, pool) for _ in range(profile.ranks)]
                engines = [StockEngine(*common, settings, host) for host in hosts]
                replica: SimulatedReplica[Any] = StockReplica(engines, settings)
            else:
                replica = PacedReplica(*common, targets)
            slowness = yardstick_ms(profile.step_time) / yardstick_ms(best.step_time)
            replicas.append(LaggingReplica(replica, endpoints, slowness if self.weighted else 1.0))
            endpoints += profile.ranks
        _Routing(self, replicas, score, seed).run()

    def _host(self, profile: Profile, pool: StockHostTier) -> StockHostTier | None:
        if not profile.host_tokens:
            return None
        if self.host_cache == "shared":
            return pool
        return StockHostTier(profile.host_tokens // profile.block_size, self.host_cache == "lazy")


class _Routing:
    def __init__(
        self, policy: Routed, replicas: list[LaggingReplica], score: Judge, seed: int
    ) -> None:
        self._choose = ROUTERS[policy.router]
        self._queue_above_tokens = policy.queue_above_tokens
        self._replicas = replicas
        self._endpoints = [endpoint for replica in replicas for endpoint in replica.endpoints]
        self._most_kv_tokens = max(endpoint.kv_tokens for endpoint in self._endpoints)
        self._score = score
        self._random = random.Random(seed)
        self._held: dict[Job, int] = {}
        self._homes: dict[int, Option] = {}
        self._live: OrderedDict[int, float] = OrderedDict()

    def run(self) -> None:
        if self._score.endless:
            self._start_endless(self._score.endless)
        score, now_ms = self._score, 0.0
        while not score.decided:
            next_look_ms = now_ms + (REPORT_DELAY_MS if self._held else score.lookahead_ms)
            now_ms = max(min(score.next_arrival_ms, next_look_ms), now_ms)
            if now_ms == math.inf:
                break
            reported_ms = now_ms - REPORT_DELAY_MS
            for replica in self._replicas:
                if replica.next_event_ms < reported_ms:
                    replica.run_until(reported_ms)
            self._score.expire(reported_ms)
            if score.next_arrival_ms <= now_ms:
                self._arrive(score.arrive(now_ms), now_ms)
            while self._held and not self._all_are_busy():
                job = min(self._held, key=self._held.__getitem__)
                del self._held[job]
                self._route(job, now_ms)
        if self._score.endless:
            self._score.endless.on_finish = lambda _: None
        for replica in self._replicas:
            if not self._score.decided:
                replica.run_until(math.inf)

    def _start_endless(self, endless: EndlessRun) -> None:
        """Every rank is kept at the job's concurrency, with no delay between requests."""
        homes: dict[Job, Endpoint] = {}

        def send(endpoint: Endpoint) -> None:
            homes[job := endless.next_request(0.0)] = endpoint
            endpoint.engine.add(job)

        endless.on_finish = lambda job: send(homes.pop(job))
        for replica in self._replicas:
            replica.next_event_ms = 0.0
        for endpoint in self._endpoints:
            for _ in range(endless.job.concurrency):
                send(endpoint)

    def _arrive(self, job: Job, now_ms: float) -> None:
        # Only Paceline's workers read this, and it is the deadline that admission would aim for.
        job.due_ms = now_ms if job.best_effort else job.deadline_ms
        if job.tokens + job.request.output_tokens > self._most_kv_tokens:
            self._score.refuse(job)
        elif self._held or self._all_are_busy():
            self._held[job] = job.tokens - max(r.cached_tokens(job) for r in self._endpoints)
        else:
            self._route(job, now_ms)

    def _all_are_busy(self) -> bool:
        limit = self._queue_above_tokens
        return limit is not None and all(r.option.backlog_tokens > limit for r in self._endpoints)

    def _route(self, job: Job, now_ms: float) -> None:
        request, options = job.request, []
        prompt, cached = request.prompt_tokens, request.cached_tokens
        for endpoint in self._endpoints:
            fits = prompt + request.output_tokens <= endpoint.kv_tokens
            if fits and endpoint.only_class in ("", job.service_class):
                if request.prefix_keys:
                    cached = endpoint.cached_tokens(job)
                option = endpoint.option
                option.cached_tokens, option.new_tokens = cached, prompt - cached
                option.is_home = self._homes.get(request.session) is option
                if request.adapter:
                    endpoint.look_for(request.adapter)
                options.append(option)
        # Ties go round, rather than always to the first endpoint.
        turn = self._random.randrange(len(options))
        choice = self._choose(options[turn:] + options[:turn], self._random)
        self._endpoints[choice.number].receive(job, now_ms)
        if request.session:
            self._follow(request.session, choice, now_ms)

    def _follow(self, session: int, home: Option, now_ms: float) -> None:
        if self._live.pop(session, None) is not None:
            self._homes[session].sessions -= 1
        self._homes[session], self._live[session] = home, now_ms
        home.sessions += 1
        while next(iter(self._live.values())) < now_ms - LIVE_SESSION_MS:
            self._homes[self._live.popitem(last=False)[0]].sessions -= 1
