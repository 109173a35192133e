"""Simulated: what each of admission's rules and cost terms gains, by turning it off.

benchmarks/README.md has the method. `python -m benchmarks.ablate --help` shows how to run a part.
"""

import argparse
import math
import random
from collections.abc import Iterable
from dataclasses import replace
from statistics import mean
from typing import Any

from benchmarks import adapters
from benchmarks.harness import batch_fill, two_paces, workloads
from benchmarks.harness.results import Case, Results
from cluster.planning.pool import SimulationPool
from scheduler.simulation.cluster import Paceline
from scheduler.simulation.judging.capacity import Scenario, Trial
from scheduler.simulation.workload import Workload
from scheduler.tuning import TUNING

# The constants that turn each rule off.
RULES: dict[str, dict[str, Any]] = {
    "horizon": {"horizon_steps": 10**6},
    "looking-past-holds": {"most_holds": 1},
    "moving-up": {"oldest_turns": 1e-9},
    "device-time": {"gap_price": 0.0},
    "streams": {"stream_tokens": 0},
    "slack": {"slack_cost": 0.0},
    "crowding": {"crowding_risk": 0.0},
    "stall": {"stall_risk": 0.0},
    "squeezing": {"rival_share": math.inf},
    "throttled-grants": {"min_share_of_spare": 1.0},
}
WORKLOADS = (*workloads.NAMES, "two-paces", "adapters", "batch-fill", "overload")
SEEDS = 3
# The rate of `blend` beside the job, as a share of its limit. It is about that of `classes`.
BESIDE_THE_JOB = 0.55


def _scenario(workload: str) -> Scenario:
    if workload == "overload":
        blend, choice = workloads.scenario("blend"), random.Random(0).choice
        requests = [r._replace(priority=choice([-1, 0, 0, 1])) for r in blend.workload.requests]
        return replace(blend, workload=Workload(requests, blend.workload.span_tokens))
    if workload == "batch-fill":
        return workloads.scenario("blend")
    special = {"two-paces": two_paces.scenario, "adapters": adapters.scenario}
    return special[workload]() if workload in special else workloads.scenario(workload)


def _figure(workload: str, scenario: Scenario, policy: Paceline, near: float | None) -> float:
    if workload == "overload":
        run = scenario.summary(Trial(policy, 2 * scenario.limit_rps))
        return run.rate_rps * run.attainment
    if workload == "batch-fill":
        rate_rps = BESIDE_THE_JOB * scenario.limit_rps
        return batch_fill.job_speed(scenario, policy, rate_rps, batch_fill.OUR_CONCURRENCY)
    return scenario.capacity_rps(policy, near or (4.0 if workload == "adapters" else None))


def run(
    rules: Iterable[str] = tuple(RULES), names: Iterable[str] = WORKLOADS, seeds: int = SEEDS
) -> Results:
    policies = {rule: Paceline(replace(TUNING, **RULES[rule])) for rule in rules}
    with SimulationPool() as pool:
        scenarios = {name: replace(_scenario(name), runner=pool.run) for name in names}

        def cases_of(name: str) -> dict[str, Case]:
            seeded = [replace(scenarios[name], seed=seed) for seed in range(seeds)]
            ours = [_figure(name, scenario, Paceline(), None) for scenario in seeded]
            unit = f"{'tokens' if name == 'batch-fill' else 'requests'}/s on {name}"

            def case_of(policy: Paceline) -> Case:
                without = [_figure(name, s, policy, n) for s, n in zip(seeded, ours, strict=True)]
                return Case(mean(ours), mean(without), unit, "simulated", True)

            return dict(zip(policies, pool.each(case_of, policies.values()), strict=True))

        found = dict(zip(scenarios, pool.each(cases_of, scenarios), strict=True))
    best = {
        rule: max((c[rule] for c in found.values()), key=lambda c: c.ratio) for rule in policies
    }
    notes = [
        f"{rule}: " + ", ".join(f"{name} {cases[rule].ratio:.2f}" for name, cases in found.items())
        for rule in policies
    ]
    return Results(best, notes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ablate")
    parser.add_argument("--rules", nargs="+", choices=RULES, default=[*RULES])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--seeds", type=int, default=SEEDS)
    asked = parser.parse_args()
    run(asked.rules, asked.workloads, asked.seeds).show("ablate")
