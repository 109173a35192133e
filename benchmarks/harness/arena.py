"""One contest between Paceline and a peer, both really running, on equal terms."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from benchmarks.harness import servers
from benchmarks.harness.forecast import Forecast, vllm_flags
from benchmarks.harness.judge import Judge
from benchmarks.harness.replay import Replay, replay
from benchmarks.harness.results import Case, Kind, Results
from benchmarks.harness.search import Bracket, bracket
from cluster.config import DEFAULT_MODEL
from scheduler.simulation.cluster import Paceline
from scheduler.simulation.judging.capacity import SUSTAINED_S, Scenario
from scheduler.simulation.peers.routed import Routed
from scheduler.simulation.peers.stock import StockSettings
from scheduler.simulation.workload import Profile, Workload
from scheduler.targets import Targets

# The simulator's name for each of vllm-router's policies that it has.
POLICIES = {"cache-aware": "cache_aware", "two-choices": "power_of_two"}
WARM_UP_REQUESTS = 30
WARM_UP_TOKENS = 12
WARM_UP_RPS = 10
SATURATING_RPS = 100
RELAXED_GAP_MS = 600_000

StartPeer = Callable[[Routed], contextlib.AbstractContextManager[str]]
"""Starts replicas with these settings behind this router, and gives its URL."""


@dataclass(frozen=True)
class Goodput:
    case: Case
    judge: Judge
    forecast: Forecast
    ours: Replay
    """Paceline's run at its capacity."""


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
        """Against `vllm serve` behind `vllm-router`: first tuned, and then as it comes."""
        goodput = self.goodput(self._tuned_stock, POLICIES)
        # With no gap to keep, the largest budget is the best, and that is vLLM's default.
        budget = ["--max-num-batched-tokens", str(self.default_budget)]
        with self._stock(budget if self.default_budget else []) as replicas:
            with servers.vllm_router(replicas) as router:
                defaults = self._replay(router.url, goodput.case.ours or goodput.case.baseline)
            throughput = self._throughput(replicas, goodput.forecast)
        self._note(
            f"at Paceline's capacity, the peer's defaults: {defaults.summary(goodput.judge)}"
        )
        worst_gap = Case(goodput.ours.worst_gap_s, defaults.worst_gap_s, "s", self.kind, False)
        cases = {"goodput": goodput.case, "worst-gap": worst_gap, "throughput": throughput}
        return Results({f"{self.name}-{name}": case for name, case in cases.items()}, self.notes)

    def goodput(self, start_peer: StartPeer, routers: Iterable[str]) -> Goodput:
        with self._paceline(self.targets.gap_ms) as server:
            self._warm_up(server.url)
            forecast = Forecast.of(server.cluster(), self.workload, self.profile)
            judge = Judge(self.targets, forecast.profile.step_time)
            limit_rps = Scenario(self.workload, forecast.scenario.fleet, self.targets).limit_rps
            self._note(f"the steady-state limit is {limit_rps:.2f}/s")
            guess_rps = forecast.capacity_rps(Paceline()) or limit_rps / 4
            ours, ours_run = self._capacity("Paceline", server.url, judge, guess_rps)
            if self.profile is None:
                # The peer is tuned with all that those runs have shown of the device.
                forecast = Forecast.of(server.cluster(), self.workload)
        peer_rps = 0.0
        for peer, guess_rps in forecast.best_peers(routers, self.budgets)[: self.finalists]:
            with start_peer(peer) as url:
                self._warm_up(url)
                theirs, _ = self._capacity(str(peer), url, judge, guess_rps or limit_rps / 4)
            # If the search did not close, the peer gets the doubt.
            peer_rps = max(peer_rps, theirs.good_rps if theirs.is_capacity else theirs.bad_rps)
        case = Case(ours.good_rps, peer_rps, "requests/s", self.kind, True)
        return Goodput(case, judge, forecast, ours_run)

    def _capacity(
        self, who: str, url: str, judge: Judge, guess_rps: float
    ) -> tuple[Bracket, Replay]:
        runs: dict[float, Replay] = {}

        def sustains(rate_rps: float) -> bool:
            for _ in range(2):
                run = runs[rate_rps] = replay(url, self.model, self._lasting(rate_rps))
                self._progress(f"{who} at {rate_rps:.2f}/s: {run.summary(judge)}")
                if (good := run.sustained(judge)) or not run.disturbed:
                    break
            return good

        found = bracket(sustains, guess_rps)
        if found.bad_rps == math.inf:
            raise RuntimeError(f"{who} failed at no rate, up to {found.good_rps:.2f}/s.")
        self._note(
            f"{who} sustains {found.good_rps:.2f}/s and not {found.bad_rps:.2f}; "
            f"the simulator says {guess_rps:.2f}"
        )
        return found, runs[found.good_rps or found.bad_rps]

    def _throughput(self, replicas: Sequence[servers.Server], forecast: Forecast) -> Case:
        """Each side's best of as many runs, taken close together since a machine's speed drifts."""
        settings = StockSettings(self.default_budget or forecast.profile.chunk_size)
        routers = forecast.by_throughput(POLICIES, settings, SATURATING_RPS)[: self.finalists]
        ours = theirs = 0.0
        with self._paceline(RELAXED_GAP_MS) as server:
            self._warm_up(server.url)
            for _ in routers:
                ours = max(ours, self._saturate("Paceline", server.url))
        for policy in (POLICIES[name] for name in routers):
            with servers.vllm_router(replicas, policy) as router:
                theirs = max(theirs, self._saturate(policy, router.url))
        return Case(ours, theirs, "tokens/s", self.kind, True)

    def _saturate(self, who: str, url: str) -> float:
        everything = self._replay(url, SATURATING_RPS)
        if len(everything.served) < everything.requests:
            raise RuntimeError(f"{who} served {len(everything.served)} of {everything.requests}.")
        self._progress(f"{who} at saturation: {everything.tokens_per_s:,.0f} tokens/s")
        return everything.tokens_per_s

    def _warm_up(self, url: str) -> None:
        first = self.workload.requests[:WARM_UP_REQUESTS]
        brief = [request._replace(output_tokens=WARM_UP_TOKENS) for request in first]
        replay(url, self.model, Workload(brief, self.workload.span_tokens).at_rate(WARM_UP_RPS))

    def _lasting(self, rate_rps: float) -> Workload:
        """The workload at this rate, repeated with fresh prefixes until the load counts."""
        once = self.workload.at_rate(rate_rps)
        return once.repeated(math.ceil(1000 * SUSTAINED_S / once.duration_ms))

    def _replay(self, url: str, rate_rps: float) -> Replay:
        return replay(url, self.model, self.workload.at_rate(rate_rps))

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

    @contextlib.contextmanager
    def _tuned_stock(self, peer: Routed) -> Iterator[str]:
        with (
            self._stock(vllm_flags(peer)) as replicas,
            servers.vllm_router(replicas, POLICIES[peer.router]) as router,
        ):
            yield router.url

    def _progress(self, text: str) -> None:
        print(f"{self.name}: {text}", file=sys.stderr, flush=True)

    def _note(self, text: str) -> None:
        self.notes.append(f"{self.name}: {text}.")
