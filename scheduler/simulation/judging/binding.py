"""Finds what keeps a fleet from a load, by easing one thing at a time and running it again."""

from dataclasses import replace
from typing import Literal

from scheduler.simulation.judging.capacity import Scenario, Trial
from scheduler.targets import Targets

Bound = Literal["compute", "cache", "gap", "first_token"]

# Enough to remove a bound that is felt, and too little to hide a lack of compute.
CACHE_TIMES, GAP_TIMES, FIRST_TOKEN_TIMES = 4, 2, 4


def bound_by(scenario: Scenario, failing: Trial) -> Bound:
    """What removes the most of its bad requests, if that is half of them. Otherwise, compute."""
    larger = [replace(p, total_blocks=CACHE_TIMES * p.total_blocks) for p in scenario.fleet]
    gap_ms = scenario.targets.gap_ms or scenario.gap_ms
    targets = replace(scenario.targets, gap_ms=gap_ms)
    eased: dict[Bound, Scenario] = {
        "cache": replace(scenario, fleet=larger),
        "first_token": replace(scenario, targets=_scaled(targets, 1, FIRST_TOKEN_TIMES)),
        "gap": replace(scenario, targets=_scaled(targets, GAP_TIMES, 1)),
    }
    found: Bound = "compute"
    enough = (1 + scenario.summary(failing).attainment) / 2
    for bound, other in eased.items():
        if failing.rate_rps <= other.limit_rps:
            attainment = other.summary(failing._replace(give_up_below=enough)).attainment
            if attainment > enough:
                found, enough = bound, attainment
    return found


def _scaled(targets: Targets, gap_times: float, first_token_times: float) -> Targets:
    def times(gap_ms: float | None, ttft_ms: float | None) -> dict[str, float | None]:
        return {
            "gap_ms": gap_ms and gap_times * gap_ms,
            "ttft_ms": ttft_ms and first_token_times * ttft_ms,
        }

    classes = {n: replace(c, **times(c.gap_ms, c.ttft_ms)) for n, c in targets.classes.items()}  # type: ignore[arg-type]
    return replace(targets, classes=classes, **times(targets.gap_ms, targets.ttft_ms))  # type: ignore[arg-type]
