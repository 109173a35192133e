"""The limit against cases that can be worked out by hand."""

import math
from dataclasses import dataclass, replace

import pytest

from cluster.planning.profiles import H100
from scheduler.simulation.judging.limit import limit_rps
from scheduler.simulation.workload import Request, Workload
from scheduler.step_time import StepTime


@dataclass(frozen=True)
class ByTokens:
    """A curve that depends only on how many tokens a step has."""

    function: object

    def step_ms(self, shape):
        return self.function(shape.prefill_tokens + shape.decodes)


def device(curve):
    return replace(H100, step_time=curve)


def uniform(prompt, output, **fields):
    return Workload([Request(n, prompt, output, **fields) for n in range(10)])


def test_on_a_straight_line_every_step_is_full_and_only_its_base_time_is_lost():
    line = StepTime(10, 0.02, 0.1, 1e-4, 1e-6)
    work_ms = line.chunk_ms(0, 1000) + 100 * 0.1 + 1e-4 * sum(range(1001, 1101))
    expected_rps = 3 * 1000 * (1 - 10 / 50) / work_ms
    assert limit_rps(uniform(1000, 101), [device(line)] * 3, 50) == pytest.approx(
        expected_rps, 1e-3
    )


@pytest.mark.parametrize(
    ("function", "best_tokens"),
    [
        (lambda tokens: 5 + math.sqrt(tokens), 2025),
        (lambda tokens: 8 + 0.02 * max(tokens - 200, 0), 2300),
        # The fullest step that fits the gap, of 1,512 tokens, is not the most efficient one.
        (lambda tokens: 10 + 0.04 * max(tokens - 512, 0), 512),
    ],
    ids=["concave", "flat then linear", "flat then steep"],
)
def test_on_a_bent_curve_the_limit_is_that_of_its_most_efficient_step(function, best_tokens):
    expected_rps = 1000 * best_tokens / function(best_tokens) / 1100
    found_rps = limit_rps(uniform(1000, 101), [device(ByTokens(function))], 50)
    assert found_rps == pytest.approx(expected_rps, rel=0.01)


def test_cached_tokens_cost_no_prefill():
    fleet = [device(ByTokens(lambda tokens: 0.01 * tokens))]
    assert limit_rps(uniform(1024, 1, cached_tokens=512), fleet, 50) == pytest.approx(1e5 / 512)
    shared_rps = limit_rps(uniform(1024, 1, prefix_keys=[7]), fleet, 50)
    assert shared_rps == pytest.approx(1e6 / (1024 + 9 * 512))


def test_a_mixed_fleet_gives_each_device_the_requests_that_suit_it():
    prefills, decodes = StepTime(1e-6, 0.1, 1, 0, 0), StepTime(1e-6, 1, 0.1, 0, 0)
    workload = Workload([Request(0, 1000, 1), Request(1, 1, 1001)] * 200)
    # Each device does its own kind of request in 100 ms. An even split would take 550 ms for each.
    assert limit_rps(workload, [device(prefills), device(decodes)], 50) == pytest.approx(20, 0.02)


def test_a_gap_that_no_step_can_meet_still_has_a_limit():
    assert 0 < limit_rps(uniform(1000, 101), [H100], 1) < limit_rps(uniform(1000, 101), [H100], 50)
