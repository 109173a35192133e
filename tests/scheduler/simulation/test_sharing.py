"""Which prompt tokens a simulation prefills, given prefix keys or a log's cached tokens."""

from dataclasses import replace

import pytest

from cluster.planning.profiles import H100
from scheduler.simulation.cluster import Paceline
from scheduler.simulation.engine import SimulatedEngine
from scheduler.simulation.judging.capacity import Scenario
from scheduler.simulation.peers.routed import Routed
from scheduler.simulation.peers.routers import ROUTERS
from scheduler.simulation.peers.stock import StockSettings
from scheduler.simulation.workload import Request, Workload
from tests.scheduler.support import conversations

STOCK = {H100.name: StockSettings()}
POLICIES = [Paceline(), Routed("lmetric"), *(Routed(router, STOCK) for router in ROUTERS)]


@pytest.fixture
def prefilled(monkeypatch):
    """Runs a workload on one replica, and gives the tokens prefilled for each request."""

    def run(workload, policy, profile=H100):
        tokens, caches, compute = [0] * len(workload.requests), set(), SimulatedEngine._compute

        def count(engine, job, chunk_tokens):
            tokens[int(job.id)] += chunk_tokens
            caches.add(engine.cache)
            compute(engine, job, chunk_tokens)

        with monkeypatch.context() as patch:
            patch.setattr(SimulatedEngine, "_compute", count)
            Scenario(workload, [profile]).run(policy, workload.rate_rps)
        assert [cache.free_blocks for cache in caches] == [profile.total_blocks]
        return tokens

    return run


@pytest.mark.parametrize("policy", POLICIES, ids=str)
def test_a_logs_cached_tokens_are_not_prefilled(prefilled, policy):
    requests = [Request(0, 5200, 3), Request(900, 33_000, 3, cached_tokens=29_953)]
    assert prefilled(Workload(requests), policy) == [5200, 3047]


def test_the_steady_state_limit_and_admission_know_a_logs_cached_tokens():
    cold = Workload([Request(n, 30_000, 2) for n in range(40)])
    warm = Workload([request._replace(cached_tokens=29_900) for request in cold.requests])
    cold_limit_rps = Scenario(cold, [H100]).limit_rps
    assert Scenario(warm, [H100]).limit_rps > 50 * cold_limit_rps
    assert Scenario(warm, [H100]).run(Paceline(), 30 * cold_limit_rps).attainment == 1


@pytest.mark.parametrize("block_size", [16, 128])
@pytest.mark.parametrize("span_tokens", [16, 24, 64, 100, 512])
def test_the_whole_kv_blocks_of_a_shared_prefix_are_reused(prefilled, span_tokens, block_size):
    shared = [1, 2, 2, 2, 3, 3, 4, 4, 4]
    requests = [Request(0, 6000, 3, [*shared, 5]), Request(900, 6000, 3, [*shared, 6])]
    profile = replace(H100, block_size=block_size)
    reused = len(shared) * span_tokens // block_size * block_size
    for policy in POLICIES[0], POLICIES[-1]:
        assert prefilled(Workload(requests, span_tokens), policy, profile) == [6000, 6000 - reused]


def test_shorter_spans_with_repeated_keys_are_served_alike_while_the_cache_evicts(prefilled):
    workload, small = conversations(0, 150), replace(H100, total_blocks=600)
    for policy in POLICIES[0], POLICIES[-1]:
        expected = prefilled(workload, policy, small)
        assert sum(expected) > sum(prefilled(workload, policy))
        assert prefilled(workload.with_spans_of(16), policy, small) == expected


@pytest.mark.parametrize(("span_tokens", "reused"), [(16, 48), (64, 192), (100, 288)])
def test_blended_workloads_each_keep_their_own_sharing(prefilled, span_tokens, reused):
    plain = Workload([Request(0, 9, 1), Request(900, 9, 1)])
    long = Workload([Request(0, 1100, 1, [1, 2]), Request(5, 1101, 1, [1, 3])], 512)
    short = Workload([Request(ms, 500 + ms, 1, [7, 8, 9, ms]) for ms in (10, 11)], span_tokens)
    tokens = prefilled(plain.blended(long, short), Paceline())
    assert tokens == [9, 1100, 510, 9, 1101 - 512, 511 - reused]
