"""One contest between Paceline and `vllm serve` behind `vllm-router`, on equal terms."""

import contextlib
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from benchmarks import servers
from benchmarks.replay import Replay, replay
from benchmarks.results import Case, Kind, Results
from benchmarks.workloads import scenario
from cluster.config import DEFAULT_MODEL
from cluster.profiles import export_profile, profile_from_json
from scheduler.budget import headroom
from scheduler.messages import Targets
from scheduler.simulation.capacity import GOOD_SHARE, Scenario
from scheduler.simulation.cluster import Paceline
from scheduler.simulation.engine import STEP_NOISE
from scheduler.simulation.routed import Routed
from scheduler.simulation.stock import StockSettings
from scheduler.simulation.tuning import best_peer
from scheduler.simulation.workload import Profile, Request, Workload

# The simulator's name for each of vllm-router's policies that it has.
POLICIES = {"cache-aware": "cache_aware", "two-choices": "power_of_two"}
# The search starts at the simulator's answer, and finds a capacity to within this factor.
STRIDE = 1.14
MOST_TRIES = 6
RELAXED_GAP_MS = 600_000
OURS = "Paceline"

Rival = Callable[[int, Sequence[str]], contextlib.AbstractContextManager[str]]
"""Starts so many replicas with these vLLM flags, and gives their URL."""


def scaled_blend(requests: int, shrink_prompts: int, shrink_outputs: int, longest: int) -> Workload:
    """Part of `blend`, from the middle, where its two traces are both in full flow."""
    blend = scenario("blend").workload
    span_tokens, start = blend.span_tokens // shrink_prompts, len(blend.requests) // 2
    scaled = (
        Request(
            request.arrival_ms,
            math.ceil(request.prompt_tokens / shrink_prompts),
            math.ceil(request.output_tokens / shrink_outputs) + 1,
            request.prefix_keys,
        )
        for request in blend.requests[start:]
    )
    fitting = (r for r in scaled if r.prompt_tokens + r.output_tokens < longest)
    return Workload(list(itertools.islice(fitting, requests)), span_tokens)


@dataclass
class Arena:
    name: str
    kind: Kind
    workload: Workload
    targets: Targets
    flags: Sequence[str]
    """vLLM's, for both sides."""
    budgets: Sequence[int]
    """The values of `max_num_batched_tokens` in the peer's grid."""
    default_budget: int | None = None
    """vLLM's default on the device, where the engine cannot see it for itself."""
    profile: Profile | None = None
    """Unset, it is what Paceline learns of the device."""
    model: str = DEFAULT_MODEL
    replicas: int = 2
    gpus_each: int = 0
    finalists: int = 1
    """How many of the grid's best, as simulated, are then run for real."""
    notes: list[str] = field(default_factory=list)

    def contest(self) -> Results:
        with self._paceline(self.targets.gap_ms) as server:
            simulation = self._simulation(server)
            profile = simulation.fleet[0]
            predicted_rps = simulation.capacity_rps(Paceline())
            ours_rps, ours = self._capacity(OURS, server.url, profile, predicted_rps)
        peer_rps = 0.0
        for peer, predicted_rps in self._best_peers(simulation)[: self.finalists]:
            with (
                self._stock(_flags(peer.stock[profile.name])) as replicas,
                servers.vllm_router(replicas, POLICIES[peer.router]) as router,
            ):
                rate_rps, _ = self._capacity(str(peer), router.url, profile, predicted_rps)
                peer_rps = max(peer_rps, rate_rps)

        # With no gap to keep, the largest budget is the best, and that is vLLM's default.
        budget = ["--max-num-batched-tokens", str(self.default_budget)]
        with self._stock(budget if self.default_budget else []) as replicas:
            with servers.vllm_router(replicas) as router:
                defaults = self._replay(router.url, ours_rps or peer_rps)
            peer_tokens = 0.0
            for policy in POLICIES.values():
                with servers.vllm_router(replicas, policy) as router:
                    peer_tokens = max(peer_tokens, self._saturate(router.url))
        with self._paceline(RELAXED_GAP_MS) as server:
            # The peer has the best of as many runs.
            ours_tokens = max(self._saturate(server.url) for _ in POLICIES)
        share = defaults.attainment(self.targets, profile.step_time)
        self._note(f"the peer's defaults keep {share:.0%} good at Paceline's capacity")
        cases = {
            "goodput": Case(ours_rps, peer_rps, "requests/s", self.kind, True),
            "worst-gap": Case(ours.worst_gap_s, defaults.worst_gap_s, "s", self.kind, False),
            "throughput": Case(ours_tokens, peer_tokens, "tokens/s", self.kind, True),
        }
        return Results({f"{self.name}-{name}": case for name, case in cases.items()}, self.notes)

    def at_one_rate(self, rate_rps: float, start_rival: Rival) -> Results:
        """The share of good requests, against a server that routes by two choices."""
        with self._paceline(self.targets.gap_ms) as server:
            simulation = self._simulation(server)
            ours = self._replay(server.url, rate_rps)
        profile = simulation.fleet[0]
        peer, _ = self._best_peers(simulation, ["two-choices"])[0]
        with start_rival(self.replicas, [*self.flags, *_flags(peer.stock[profile.name])]) as url:
            replay(url, self.model, self._sample())
            theirs = self._replay(url, rate_rps)
        ours_share, their_share = (
            run.attainment(self.targets, profile.step_time) for run in (ours, theirs)
        )
        case = Case(ours_share, their_share, "share good", self.kind, True)
        return Results({f"{self.name}-attainment": case}, [f"The rival ran as {peer}."])

    def _best_peers(
        self, simulation: Scenario, routers: Sequence[str] = tuple(POLICIES)
    ) -> list[tuple[Routed, float]]:
        """The best router and settings for each budget, with its capacity, as simulated."""
        best = [best_peer(simulation, routers, _grid(budget)) for budget in self.budgets]
        return sorted(best, key=lambda entry: -entry[1])

    def _capacity(
        self, who: str, url: str, profile: Profile, predicted_rps: float
    ) -> tuple[float, Replay]:
        """The highest rate tried at which enough requests were good, and that run."""
        good_rps, bad_rps, rate_rps = 0.0, math.inf, predicted_rps
        runs: dict[float, Replay] = {}
        while len(runs) < MOST_TRIES and bad_rps > good_rps * STRIDE * 1.01:
            runs[rate_rps] = self._replay(url, rate_rps)
            share = runs[rate_rps].attainment(self.targets, profile.step_time)
            print(f"{self.name}, {who}: {share:.1%} good at {rate_rps:.2f}/s", file=sys.stderr)
            good_rps, bad_rps = (rate_rps, bad_rps) if share >= GOOD_SHARE else (good_rps, rate_rps)
            if good_rps and bad_rps < math.inf:
                rate_rps = math.sqrt(good_rps * bad_rps)
            else:
                stride = STRIDE ** len(runs)
                rate_rps = good_rps * stride if good_rps else bad_rps / stride
        if not good_rps:
            self._note(f"{who} met the targets at no rate down to {bad_rps:.2f}/s")
            # Its capacity is somewhere below, and the doubt goes to the peer.
            return 0.0 if who == OURS else bad_rps, runs[bad_rps]
        self._note(f"{who} sustains {good_rps:.2f}/s; the simulator says {predicted_rps:.2f}")
        return good_rps, runs[good_rps]

    def _simulation(self, server: servers.Server) -> Scenario:
        if self.profile is not None:
            return Scenario(self.workload, [self.profile] * self.replicas, self.targets)
        replay(server.url, self.model, self._sample())
        replica = server.cluster()["replicas"][0]
        profile = profile_from_json("learned", export_profile(replica))
        # Simulated steps are steadier. Without this, the peer would be given too large a budget.
        share = headroom(replica["step_error"]) / headroom(STEP_NOISE)
        targets = replace(self.targets, gap_ms=share * self.targets.gap_for(profile.step_time))
        return Scenario(self.workload, [profile] * self.replicas, targets)

    def _sample(self) -> Workload:
        return Workload(self.workload.requests[:60], self.workload.span_tokens).at_rate(10)

    def _replay(self, url: str, rate_rps: float) -> Replay:
        return replay(url, self.model, self.workload.at_rate(rate_rps))

    def _saturate(self, url: str) -> float:
        everything = self._replay(url, rate_rps=100)
        if len(everything.served) < everything.requests:
            raise RuntimeError(f"{url} served {len(everything.served)} of {everything.requests}.")
        return everything.tokens_per_s

    def _paceline(self, gap_ms: float | None) -> contextlib.AbstractContextManager[servers.Server]:
        config = {"replicas": self.replicas, "gap_ms": gap_ms, "ttft_ms": self.targets.ttft_ms}
        if self.profile is not None:
            config["chunk_size"] = self.profile.chunk_size
        return servers.paceline(*self.flags, model=self.model, config=config)

    def _stock(
        self, flags: Sequence[str]
    ) -> contextlib.AbstractContextManager[list[servers.Server]]:
        return servers.vllm_serve(
            self.replicas, *self.flags, *flags, model=self.model, gpus_each=self.gpus_each
        )

    def _note(self, text: str) -> None:
        self.notes.append(f"{self.name}: {text}.")


def _grid(budget: int) -> list[StockSettings]:
    thresholds = [(0, False), *itertools.product((budget // n for n in (2, 4, 8)), (True, False))]
    return [StockSettings(budget, *pair, window) for pair in thresholds for window in (32, 0)]


def _flags(settings: StockSettings) -> list[str]:
    budget, adaptive = settings.max_num_batched_tokens, "--long-prefill-token-threshold-adaptive"
    return [
        *("--max-num-batched-tokens", str(budget), "--max-num-seqs", str(min(budget, 1024))),
        *("--long-prefill-token-threshold", str(settings.long_prefill_token_threshold)),
        *([adaptive] if settings.long_prefill_token_threshold_adaptive else []),
        *("--cache-aware-admission-window", str(settings.cache_aware_admission_window)),
    ]
