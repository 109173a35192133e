"""The parts of a head-to-head that decide its figures."""

from dataclasses import asdict

import pytest

from benchmarks.harness.forecast import Forecast
from benchmarks.harness.judge import Judge
from benchmarks.harness.search import MOST_TRIES, bracket
from cluster.planning.profiles import H100
from scheduler.targets import Targets
from tests.scheduler.support import SLOW, conversations


@pytest.mark.parametrize("guess_rps", [6, 9.5, 10, 11, 17])
def test_the_search_closes_on_a_capacity_from_either_side(guess_rps):
    found = bracket(lambda rate_rps: rate_rps <= 10, guess_rps)
    assert found.good_rps <= 10 < found.bad_rps <= 1.031 * found.good_rps


def test_the_search_gives_up_on_a_server_that_sustains_nothing():
    tried = []
    assert bracket(tried.append, 10) == (0, min(tried))
    assert len(tried) == MOST_TRIES


@pytest.mark.parametrize(
    ("first_token_s", "gaps_s", "verdict"),
    [
        (0.5, [0.04] * 99 + [0.9], "good"),
        (0.7, [0.04], "late"),
        (0.5, [0.04] * 98 + [0.06] * 2, "uneven"),
        (0.5, [0.04] * 99 + [1.1], "uneven"),
        (0.5, [0.04, 0, 0, 0] * 98 + [0.06, 0, 0, 0] * 2, "uneven"),
    ],
)
def test_the_judge_names_what_a_stream_missed(first_token_s, gaps_s, verdict):
    assert Judge(Targets(), H100.step_time).verdict(1000, first_token_s, gaps_s) == verdict


def test_a_jittery_host_gets_the_peer_a_smaller_budget():
    def budget(jitter_ms):
        replica = asdict(SLOW) | {"gap_ms": 1000, "device": "slow", "step_error": 0.03}
        cluster = {"admission": {"jitter_ms": jitter_ms, "ttft_ms": 10_000}, "replicas": [replica]}
        forecast = Forecast.of(cluster, conversations(0, 150, output=10))
        (peer, _), *_ = forecast.best_peers(["two-choices"], [768, 1536])
        return peer.stock["learned"].max_num_batched_tokens

    assert (budget(0), budget(300)) == (1536, 768)


def test_a_capacity_needs_a_rate_that_failed():
    found = bracket(lambda _: True, 9)
    assert found.good_rps > 100 and not found.is_capacity
