"""`paceline simulate` on sessions: how many a fleet carries, and what more host memory would do."""

import functools
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from cluster.planning import output, planner
from cluster.planning.fleet import Fleet
from cluster.planning.pool import SimulationPool
from cluster.planning.profiles import describe_fleet
from cluster.planning.traces.sessions import LoadedSessions
from scheduler.simulation.cluster import Paceline
from scheduler.simulation.judging.capacity import Policy
from scheduler.simulation.judging.carrying import (
    GOOD_TURN_SHARE,
    SessionRun,
    SessionScenario,
    most_carried,
)
from scheduler.simulation.peers.grids import short_grid
from scheduler.simulation.peers.routed import Routed
from scheduler.simulation.peers.session_search import SESSION_ROUTERS, SessionPeerSearch
from scheduler.simulation.sessions import SessionWorkload
from scheduler.targets import Targets

# Runs with different seeds differ by about this much, so a smaller gain is called none.
LEAST_GAIN = 0.05


class _Outcome(NamedTuple):
    name: str
    policy: Policy
    run: SessionRun
    carried: bool


@dataclass(frozen=True)
class SessionQuestion:
    policies: Sequence[str]
    sessions: int | None
    """None asks for the most."""
    targets: Targets
    mean_gap: bool
    seed: int
    judged_ms: float

    def answer(self, fleet: Fleet, traces: LoadedSessions, as_json: bool) -> None:
        names = planner.policy_names(self.policies or ["paceline"])
        if "split" in names:
            raise ValueError("The policy split is not modelled for sessions.")
        workload = traces.workload
        if not fleet.caches_prefixes:
            workload = SessionWorkload(workload.sessions, span_tokens=2**30)
        scenario = SessionScenario(
            workload, fleet.replicas, self.targets, self.seed, self.judged_ms
        )
        # A fleet with no host cache is compared with one as large as its devices' caches.
        more = scenario.with_host_tokens(lambda p: 2 * p.host_tokens or p.kv_tokens)
        asked = [*((scenario, name) for name in names), (more, names[0])]
        with output.progress() as show, SimulationPool() as pool:
            *outcomes, larger = pool.each(lambda each: self._outcome(*each, pool, show), asked)
        notes = self._notes(fleet, traces, outcomes, larger)
        if as_json:
            print(json.dumps(self._json(fleet, outcomes, larger, notes)))
        else:
            self._print_table(fleet, outcomes, notes)

    def _outcome(
        self, scenario: SessionScenario, name: str, pool: SimulationPool, show: output.Show
    ) -> _Outcome:
        def runs(policies: Sequence[Policy], clients: int) -> list[SessionRun]:
            show(f"{clients:,} sessions")
            return pool.map(functools.partial(scenario.run, clients=clients), policies)

        policy: Policy = Paceline()
        routers = SESSION_ROUTERS if name == "best-peer" else [name]
        if self.sessions and name != "best-peer":
            gap_ms = min(self.targets.gap_for(p.step_time) for p in scenario.fleet)
            peers = [Routed(name, s, host_cache="lazy") for s in short_grid(scenario.fleet, gap_ms)]
            policies: Sequence[Policy] = [policy] if name == "paceline" else peers
            tried = zip(policies, runs(policies, self.sessions), strict=True)
            policy, found = max(tried, key=lambda each: each[1].attainment(self.mean_gap))
            return _Outcome(name, policy, found, found.attainment(self.mean_gap) >= GOOD_TURN_SHARE)
        if name == "paceline":
            near = scenario.cached_sessions * 3 // 4 + 1
            most = most_carried(lambda n: runs([policy], n)[0], near, self.mean_gap)
        else:
            search = SessionPeerSearch(scenario, runs, self.mean_gap)
            search.tune(routers, climb=name == "best-peer")
            policy, most = search.winner or policy, search.record
        run = most if most and not self.sessions else runs([policy], self.sessions or 1)[0]
        return _Outcome(name, policy, run, run.attainment(self.mean_gap) >= GOOD_TURN_SHARE)

    def _helps(self, first: _Outcome, larger: _Outcome) -> bool:
        good_rates = [o.run.turns_per_s * o.run.attainment(self.mean_gap) for o in (first, larger)]
        return good_rates[1] > (1 + LEAST_GAIN) * good_rates[0]

    def _notes(
        self, fleet: Fleet, traces: LoadedSessions, outcomes: Sequence[_Outcome], larger: _Outcome
    ) -> list[str]:
        first, run = outcomes[0], larger.run
        has_host = any(profile.host_tokens for profile in fleet.replicas)
        change = "twice the host cache" if has_host else "a host cache as large as the devices'"
        notes = [
            f"More host memory would {'help' if self._helps(first, larger) else 'not help much'}. "
            f"With {change}: {run.sessions:,} sessions, {run.turns_per_s:,.2f} turns/s, "
            f"{run.attainment(self.mean_gap):.1%} good."
        ]
        notes += [
            f"Under {o.name}, fewer than {GOOD_TURN_SHARE:.0%} of turns are good with "
            f"{o.run.sessions:,} session{'s' * (o.run.sessions > 1)}."
            for o in outcomes
            if not o.carried
        ]
        notes += [*output.not_modelled(fleet), *fleet.notes, *traces.notes]
        notes += [
            f"One {name} replica holds {profile.ranks * profile.kv_tokens:,} tokens on its GPUs, "
            f"and {profile.ranks * profile.host_tokens:,} in its host cache. "
            f"Step times: {profile.source}."
            for name, (profile, *_) in fleet.devices.items()
        ]
        return notes + [f"{o.name} ran as {o.policy}" for o in outcomes if o.name != "paceline"]

    def _figures(self, outcome: _Outcome) -> dict[str, Any]:
        run = outcome.run
        figures = {name: value for name, value in asdict(run).items() if "good" not in name}
        return figures | {
            "policy": outcome.name,
            "settings": str(outcome.policy),
            "sessions": run.sessions if outcome.carried or self.sessions else 0,
            "attainment": run.attainment(self.mean_gap),
            "ttft_ms": run.ttft_ms._asdict(),
            "gap_ms": run.gap_ms._asdict(),
        }

    def _json(
        self, fleet: Fleet, outcomes: Sequence[_Outcome], larger: _Outcome, notes: list[str]
    ) -> dict[str, Any]:
        results = [self._figures(outcome) for outcome in outcomes]
        return {
            **output.about(fleet, self.mean_gap),
            "fleet": describe_fleet(fleet.replicas),
            "replicas": len(fleet.replicas),
            "bound_by": "cache" if self._helps(outcomes[0], larger) else "compute",
            "with_more_host_cache": self._figures(larger),
            "notes": notes,
            **results[0],
            "results": results,
        }

    def _print_table(self, fleet: Fleet, outcomes: Sequence[_Outcome], notes: list[str]) -> None:
        table = output.table(
            *("policy", "sessions" if self.sessions else "most\nsessions"),
            *("turns/s", "good", "cached", "TTFT ms\np50", "p99", "longest\nwait s", "refused"),
        )
        for outcome in outcomes:
            run = outcome.run
            table.add_row(
                outcome.name,
                f"{self._figures(outcome)['sessions']:,}",
                f"{run.turns_per_s:,.2f}",
                f"{run.attainment(self.mean_gap):.1%}",
                f"{run.hit_rate:.1%}",
                *("none" if ms is None else f"{ms:,.0f}" for ms in run.ttft_ms),
                f"{run.longest_wait_ms / 1000:,.0f}",
                f"{run.refused:,}",
            )
        output.print_page(output.title(fleet, describe_fleet(fleet.replicas)), table, notes)
