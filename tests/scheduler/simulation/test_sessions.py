import random
from dataclasses import replace

import pytest

from scheduler.prefix_keys import common_spans
from scheduler.simulation.cluster import Paceline
from scheduler.simulation.judging.carrying import SessionRun, SessionScenario, most_carried
from scheduler.simulation.peers.routed import Routed
from scheduler.simulation.peers.stock import StockSettings
from scheduler.simulation.sessions import Session, SessionWorkload, Turn
from scheduler.targets import Targets
from scheduler.tuning import TUNING
from tests.scheduler.support import SLOW

# Each holds four contexts on its device, and eight more in its host cache.
DEVICE = replace(SLOW, total_blocks=50_000 // 16, host_tokens=100_000, load_token_ms=0.02)
TARGETS = Targets(1000, 4000)


def growing(rng):
    tokens, turns = rng.randint(10_000, 12_000), []
    for _ in range(40):
        shared, tokens = tokens, tokens + rng.randint(10, 90)
        turns.append(Turn(rng.uniform(2000, 20_000), tokens, rng.randint(1, 5), shared))
    return Session(turns)


def scenario(device=DEVICE, minutes=10):
    workload = SessionWorkload([growing(random.Random(seed)) for seed in range(5)])
    return SessionScenario(workload, [device] * 2, TARGETS, judged_ms=60_000 * minutes)


def peer(router, host_cache="default"):
    return Routed(router, {"slow": StockSettings(1024)}, host_cache=host_cache)


def test_a_turn_shares_what_its_trace_says_and_another_replay_only_the_system_prompt():
    turns = [(5000, 0), (9000, 4900), (300, 0), (9500, 8000), (3000, 1280)]
    session = Session([Turn(0, tokens, 1, shared) for tokens, shared in turns], 1, 1280)
    workload = SessionWorkload([session])
    keys, again = (list(workload.prefix_keys(session, replay)) for replay in (1, 2))
    assert [len(own) for own in keys] == [tokens // 128 for tokens, _ in turns]
    shared = [common_spans(keys[a], keys[b]) for a, b in ((0, 1), (1, 3), (3, 4))]
    assert shared == [4900 // 128, 8000 // 128, 10]
    assert common_spans(keys[1], again[1]) == 10


def test_a_session_is_cut_before_its_first_long_turn():
    session = Session([Turn(9000, 100, 10), Turn(0, 200, 10), Turn(0, 100, 10)])
    assert SessionWorkload([session]).cut(209, 5000).turns == [Turn(5000, 100, 10)]


@pytest.mark.parametrize(
    "policy",
    [Paceline(), peer("sticky"), peer("lmetric", "lazy"), peer("token-load", "shared")],
    ids=str,
)
def test_a_host_cache_keeps_the_sessions_that_the_devices_cannot(policy):
    with_host = scenario().run(policy, 12)
    assert with_host.hit_rate > 0.9 and with_host.host_hit_rate > 0.1
    if isinstance(policy, Routed):
        assert scenario(replace(DEVICE, host_tokens=0)).run(policy, 12).hit_rate < 0.75


def test_holding_each_block_once_keeps_more_than_vllm_s_default_does():
    ours, theirs = (scenario().run(policy, 18) for policy in (Paceline(), peer("sticky")))
    assert ours.hit_rate > 0.9 > theirs.hit_rate


def test_under_overload_the_working_set_keeps_the_fleet_from_collapse():
    unbounded = Paceline(replace(TUNING, short_context_gaps=10**6))
    ours, collapsed = (scenario(minutes=20).run(p, 44) for p in (Paceline(), unbounded))
    assert ours.turns_per_s > 1.5 * collapsed.turns_per_s
    assert 60_000 < ours.longest_wait_ms < 600_000


def test_a_lost_context_makes_a_turn_late_however_soon_it_is_computed_again():
    run = scenario(replace(DEVICE, host_tokens=0)).run(peer("sticky"), 14)
    assert run.good_by_mean_gap < run.hit_rate + 0.1 < 0.8


@pytest.mark.parametrize("most", [0, 1, 37, 900])
def test_the_search_ends_just_under_a_number_that_failed(most):
    def run(clients):
        good = 0.95 if clients <= most else 0.94
        return SessionRun(clients, 0, 0, good, 0, 0, 0, None, None, 0, 0, 0)

    found = most_carried(run, 100, mean_gap=False)
    assert most / 1.02 <= (found.sessions if found else 0) <= most
