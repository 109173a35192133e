from dataclasses import replace

import pytest

from scheduler.simulation.judging.capacity import Scenario, Trial
from scheduler.simulation.judging.fleet_size import fewest_replicas
from scheduler.simulation.peers.routed import Routed
from scheduler.simulation.peers.stock import StockSettings
from scheduler.simulation.workload import Request, Workload
from tests.scheduler.support import SLOW, SLOW_TARGETS, conversations

PEER = Routed("lmetric", {"slow": StockSettings(1024)})
SHORT = Scenario(conversations(0, 30, longest=16_000, output=30), [SLOW], SLOW_TARGETS)


def test_a_capacity_is_sustained_for_two_minutes_and_one_percent_more_is_not():
    best = SHORT.at_capacity(PEER)
    assert best.sustained and best.requests >= 120 * best.rate_rps
    assert not SHORT.sustains(PEER, 1.01 * best.rate_rps)


def test_a_burst_that_one_replay_absorbs_is_no_capacity():
    scenario = Scenario(Workload([Request(n, 1000, 10) for n in range(10)]), [SLOW], SLOW_TARGETS)
    burst_rps = 2 * scenario.limit_rps
    assert scenario.run(PEER, burst_rps).attainment == 1
    assert scenario.summary(Trial(PEER, burst_rps, must_sustain=True)).attainment < 0.5
    assert 0.8 < scenario.capacity_rps(PEER) / scenario.limit_rps <= 1


def test_one_request_that_is_refused_leaves_no_capacity():
    requests = [Request(n, 100, 2) for n in range(300)]
    requests[5] = Request(5, 3000, 2)
    scenario = Scenario(Workload(requests), [replace(SLOW, total_blocks=100)], SLOW_TARGETS)
    assert scenario.run(PEER, 10).attainment > 0.99
    assert scenario.capacity_rps(PEER) == 0


def test_copies_of_a_trace_keep_its_rate_and_its_sharing_but_share_nothing_with_each_other():
    once = SHORT.workload
    thrice = once.repeated(3)
    assert thrice.rate_rps == pytest.approx(once.rate_rps)
    keys, repeated_keys = ({k for r in w.requests for k in r.prefix_keys} for w in (once, thrice))
    assert len(repeated_keys) == 3 * len(keys)


def test_a_load_too_large_to_hold_is_refused_by_name():
    with pytest.raises(ValueError, match="over 2,000,000 requests"):
        SHORT.summary(Trial(PEER, 100_000))


def test_a_fleet_one_replica_smaller_than_the_fewest_does_not_keep_up():
    rate_rps = 2.9 * SHORT.limit_rps
    found = fewest_replicas(SHORT, rate_rps, [PEER])
    assert found.replicas > 3
    assert replace(SHORT, fleet=[SLOW] * found.replicas).sustains(PEER, rate_rps)
    assert not replace(SHORT, fleet=[SLOW] * (found.replicas - 1)).sustains(PEER, rate_rps)
