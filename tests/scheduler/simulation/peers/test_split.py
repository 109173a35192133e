from dataclasses import replace

import pytest

from scheduler.simulation.cluster import Paceline
from scheduler.simulation.judging.capacity import Scenario
from scheduler.simulation.peers.routed import Routed
from scheduler.simulation.peers.split import Split
from scheduler.simulation.peers.split_search import likely_splits
from scheduler.simulation.peers.stock import StockSettings
from scheduler.simulation.workload import Request, Workload
from tests.scheduler.support import H100

STOCK = Routed("token-load", {"h100": StockSettings()})
WORKLOAD = Workload([Request(0, 100, 400), Request(1000, 30_000, 5)])


def jobs(policy, transfer_token_ms=0.0):
    fleet = [replace(H100, transfer_token_ms=transfer_token_ms, step_noise=0)] * 2
    return Scenario(WORKLOAD, fleet).run(policy, WORKLOAD.rate_rps).jobs


@pytest.mark.parametrize("pool", [STOCK, Paceline()], ids=["stock", "paced"])
def test_a_long_prompt_slows_no_stream_and_pays_for_its_transfer(pool):
    stream, free = jobs(Split(1, pool, pool))
    assert (stream.generated, stream.slow_gaps, free.generated) == (400, 0, 5)
    assert stream.last_token_ms - stream.first_token_ms < 400 * 7.2
    _, priced = jobs(Split(1, pool, pool), transfer_token_ms=0.01)
    assert priced.first_token_ms - free.first_token_ms == pytest.approx(300, abs=10)


@pytest.mark.parametrize(("output_tokens", "for_prefill"), [(2, 7), (20_000, 1)])
def test_a_search_begins_with_the_division_that_the_load_calls_for(output_tokens, for_prefill):
    workload = Workload([Request(1000 * n, 4000, output_tokens) for n in range(10)])
    assert likely_splits(Scenario(workload, [H100] * 8))[0].prefill_replicas == for_prefill
