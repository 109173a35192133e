from dataclasses import replace

import pytest

from cluster.planning import planner
from cluster.planning.pool import SimulationPool
from scheduler.simulation.cluster import Paceline
from scheduler.simulation.judging.capacity import Scenario, Trial
from tests.scheduler.support import SLOW, SLOW_TARGETS, conversations

SCENARIO = Scenario(conversations(0, 60, longest=16_000, output=20), [SLOW], SLOW_TARGETS)


def test_a_search_finds_the_same_on_any_number_of_cores():
    alone = planner.at_capacity(SCENARIO, "two-choices")
    with SimulationPool(cores=3) as pool:
        pooled = planner.at_capacity(replace(SCENARIO, runner=pool.run), "two-choices")
    assert alone.capacity_rps > 0
    assert (pooled.policy, pooled.summary) == (alone.policy, alone.summary)


def test_an_error_in_a_run_reaches_the_caller():
    with SimulationPool(cores=1) as pool, pytest.raises(ValueError, match="part of the fleet"):
        scenario = replace(SCENARIO, runner=pool.run)
        pool.each(lambda rate_rps: scenario.summary(Trial(Paceline(), rate_rps)), [1e6, 2e6])


def test_a_plotted_line_goes_through_its_capacity_and_past_it():
    outcome = planner.at_capacity(SCENARIO, "lmetric")
    points = planner.across_rates(outcome)
    assert points[0].rate_rps < outcome.capacity_rps < points[-1].rate_rps
    assert outcome.summary in points
    assert points[-1].attainment < 0.9
