"""Finds the fewest replicas that keep up a rate."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from scheduler.simulation.judging.capacity import LEAST_OF_LIMIT, Policy, Scenario, Trial
from scheduler.simulation.judging.summary import RunSummary
from scheduler.simulation.workload import MAX_REPLICAS


class SizedFleet(NamedTuple):
    replicas: int
    policy: Policy
    summary: RunSummary


def fewest_replicas(
    one_replica: Scenario, rate_rps: float, policies: Sequence[Policy]
) -> SizedFleet | None:
    """A fleet on which one of `policies` sustains the rate, and none does with a replica less.

    The search starts where the steady-state limit allows, and gives up at 64 times that size.
    """

    def sustained_by(replicas: int) -> SizedFleet | None:
        scenario = replace(one_replica, fleet=[one_replica.fleet[0]] * replicas)
        trials = (Trial(policy, rate_rps, must_sustain=True) for policy in policies)
        with closing(scenario.summaries(trials)) as summaries:
            runs = zip(policies, summaries, strict=True)
            return next((SizedFleet(replicas, *run) for run in runs if run[1].sustained), None)

    least = math.ceil(rate_rps / one_replica.limit_rps)
    most = min(round(least / LEAST_OF_LIMIT), MAX_REPLICAS)
    too_few, stride, found = least - 1, math.ceil(least / 4), None
    while too_few < (found.replicas - 1 if found else most):
        replicas = (too_few + found.replicas) // 2 if found else min(too_few + stride, most)
        if fleet := sustained_by(replicas):
            found = fleet
        else:
            too_few, stride = replicas, 2 * stride
    return found
