from dataclasses import replace

from cluster.planning.profiles import A100_40, H100
from scheduler.simulation.judging.capacity import Scenario
from scheduler.simulation.peers.grids import short_grid
from scheduler.simulation.peers.routed import Routed
from scheduler.simulation.peers.search import PeerSearch
from scheduler.simulation.peers.stock import StockSettings
from tests.scheduler.support import SLOW, SLOW_TARGETS, conversations

SCENARIO = Scenario(conversations(2, 400), [SLOW], SLOW_TARGETS)


def test_a_sweep_picks_the_budget_that_keeps_the_gap_and_finds_the_edge_of_its_capacity():
    search = PeerSearch(SCENARIO)
    search.sweep(["lmetric"], [StockSettings(8192), StockSettings(1024), StockSettings(64)])
    assert search.winner.stock == {"slow": StockSettings(1024)}
    assert SCENARIO.sustains(search.winner, search.capacity_rps)
    assert not SCENARIO.sustains(search.winner, 1.01 * search.capacity_rps)


def test_under_the_mean_gap_rule_a_peer_may_take_larger_steps():
    peer = Routed("lmetric", {"slow": StockSettings(4096)})
    assert replace(SCENARIO, mean_gap=True).capacity_rps(peer) > 2 * SCENARIO.capacity_rps(peer)


def test_a_climb_leaves_a_poor_budget_behind():
    search = PeerSearch(replace(SCENARIO, workload=conversations(2, 40, output=10)))
    search.enter([Routed("lmetric", {"slow": StockSettings(640)})])
    before_rps = search.capacity_rps
    search.climb(["lmetric"])
    assert search.capacity_rps > 1.1 * before_rps


def test_the_short_grid_suits_each_kind_of_device():
    for stock in short_grid([H100, A100_40], 50):
        assert stock["h100"].max_num_batched_tokens > 2 * stock["a100-40"].max_num_batched_tokens
