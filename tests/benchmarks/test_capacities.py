"""The simulated benchmarks and their peer sweep, on a toy in place of the real cases."""

import pytest

from benchmarks import goodput, peers, placement
from benchmarks.harness import workloads
from scheduler.simulation.judging.capacity import Scenario
from tests.scheduler.support import SLOW, SLOW_TARGETS, conversations

TOY = Scenario(conversations(0, 30, longest=60_000, output=10), [SLOW], SLOW_TARGETS)


@pytest.fixture
def toy(monkeypatch, tmp_path):
    (tmp_path / "peers.json").write_text("{}")
    monkeypatch.setattr(peers, "RECORD", tmp_path / "peers.json")
    monkeypatch.setattr(workloads, "CASES", ("chat", "chat-mean-gap"))
    monkeypatch.setattr(workloads, "scenario", lambda case: TOY)


def test_every_case_has_a_recorded_peer():
    assert set(peers.winners()) == {*workloads.CASES, *workloads.WIDE_CASES}


def test_goodput_measures_the_peer_that_the_sweep_recorded(toy, monkeypatch):
    monkeypatch.setattr("sys.argv", ["peers", *workloads.CASES, "--quick"])
    peers.main()
    results = goodput.run()
    assert results.cases["chat"].baseline == peers.winners()["chat"].near_rps > 0
    assert 0 < results.cases["chat"].ours <= TOY.limit_rps
    assert "Not yet tuned over the full grid: chat, chat-mean-gap." in results.notes


def test_on_one_replica_placement_makes_little_difference(toy):
    assert placement.run().cases["chat"].ratio == pytest.approx(1, abs=0.2)
