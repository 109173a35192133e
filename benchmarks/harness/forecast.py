"""What the simulator expects of a real contest: each side's capacity, and the peer's best flags."""

import itertools
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cluster.planning.profiles import export_profile, profile_from_json
from scheduler.admission.fleet.lag import usable_ms
from scheduler.simulation.judging.capacity import Policy, Scenario
from scheduler.simulation.peers.routed import Routed
from scheduler.simulation.peers.search import PeerSearch
from scheduler.simulation.peers.stock import StockSettings
from scheduler.simulation.workload import Profile, Workload
from scheduler.targets import Targets

# In a short workload, one seed's capacity turns on where a few long prompts land.
SEEDS = 5
SEMIFINALISTS = 4
TOLERANCE = 0.03


@dataclass(frozen=True)
class Forecast:
    scenario: Scenario

    @classmethod
    def of(
        cls, cluster: dict[str, Any], workload: Workload, profile: Profile | None = None
    ) -> "Forecast":
        """From a warm Paceline's `/cluster`. With no profile, it is what a replica has learned.

        The simulator has no host, so the time that a real one takes comes off both sides' targets.
        """
        admission, replicas = cluster["admission"], cluster["replicas"]
        first = replicas[0]
        gap_ms = usable_ms(first["gap_ms"], admission["jitter_ms"])
        if profile is None:
            profile = profile_from_json("learned", export_profile(first))
            profile = replace(profile, step_noise=first["step_error"])
        # A step under way, which a new request cannot join, and the ways in and out.
        ttft_ms = max(admission["ttft_ms"] - first["gap_ms"], admission["ttft_ms"] / 2)
        return cls(Scenario(workload, [profile] * len(replicas), Targets(gap_ms, ttft_ms)))

    @property
    def profile(self) -> Profile:
        return self.scenario.fleet[0]

    def capacity_rps(self, policy: Policy, near_rps: float | None = None) -> float:
        return statistics.median(
            s.capacity_rps(policy, near_rps, TOLERANCE) for s in self._seeded()
        )

    def best_peers(
        self, routers: Iterable[str], budgets: Sequence[int]
    ) -> list[tuple[Routed, float]]:
        """The likeliest winners of the grid, each with its capacity, best first."""
        heats = itertools.product(routers, budgets)
        winners = [self._heat(router, budget) for router, budget in heats]
        winners = sorted(winners, key=lambda winner: -winner[1])[:SEMIFINALISTS]
        settled = [(peer, self.capacity_rps(peer, near_rps)) for peer, near_rps in winners]
        return sorted(settled, key=lambda winner: -winner[1])

    def by_throughput(
        self, routers: Iterable[str], settings: StockSettings, rate_rps: float
    ) -> list[str]:
        """The routers, from the one that gets through the workload soonest."""

        def total_ms(router: str) -> float:
            peer = Routed(router, {self.profile.name: settings})
            scores = (scenario.run(peer, rate_rps) for scenario in self._seeded())
            return sum(max(job.last_token_ms for job in score.jobs) for score in scores)

        return sorted(routers, key=total_ms)

    def _heat(self, router: str, budget: int) -> tuple[Routed, float]:
        search = PeerSearch(self.scenario)
        search.sweep([router], _grid(budget))
        assert search.winner is not None
        return search.winner, search.capacity_rps

    def _seeded(self) -> list[Scenario]:
        return [replace(self.scenario, seed=seed) for seed in range(SEEDS)]


def _grid(budget: int) -> list[StockSettings]:
    thresholds = [(0, False), *itertools.product((budget // n for n in (2, 4, 8)), (True, False))]
    return [StockSettings(budget, *pair, window) for pair in thresholds for window in (32, 0)]


def vllm_flags(peer: Routed) -> list[str]:
    (settings,) = peer.stock.values()
    budget, adaptive = settings.max_num_batched_tokens, "--long-prefill-token-threshold-adaptive"
    return [
        *("--max-num-batched-tokens", str(budget), "--max-num-seqs", str(min(budget, 1024))),
        *("--long-prefill-token-threshold", str(settings.long_prefill_token_threshold)),
        *([adaptive] if settings.long_prefill_token_threshold_adaptive else []),
        *("--cache-aware-admission-window", str(settings.cache_aware_admission_window)),
    ]
