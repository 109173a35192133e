"""Tunes the peer for each case of `agents`, and records the winners in `agent_peers.json`.

Run `python -m benchmarks.agent_peers` after a change to the simulated peers or devices.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from benchmarks.harness import agent_fleet
from cluster.planning.pool import SimulationPool
from scheduler.simulation.judging.carrying import SessionRun, SessionScenario
from scheduler.simulation.peers.grids import router_grid
from scheduler.simulation.peers.routed import Routed
from scheduler.simulation.peers.session_search import (
    HOST_KINDS,
    SESSION_ROUTERS,
    Runs,
    SessionPeerSearch,
)

RECORD = Path(__file__).with_suffix(".json")
# For each case: whether it has host caches, and whether it is judged by a stream's mean gap.
CASES = {"capacity": (True, False), "capacity-mean-gap": (True, True), "defaults": (False, True)}


@dataclass(frozen=True)
class Winner:
    peer: Routed
    near_sessions: int
    """Where the benchmark starts its own search for this peer's capacity."""


def winners() -> dict[str, Winner]:
    return msgspec.json.decode(RECORD.read_bytes(), type=dict[str, Winner])


def search_for(case: str, scenario: SessionScenario, pool: SimulationPool) -> SessionPeerSearch:
    has_host, mean_gap = CASES[case]
    scenario = scenario.with_host_tokens(lambda profile: profile.host_tokens * has_host)
    return SessionPeerSearch(scenario, runs_of(scenario, pool), mean_gap)


def runs_of(scenario: SessionScenario, pool: SimulationPool) -> Runs:
    def runs(peers: Sequence[Routed], clients: int) -> list[SessionRun]:
        return pool.map(functools.partial(scenario.run, clients=clients), peers)

    return runs


def under_overload(tuned: Routed) -> list[Routed]:
    """Every router and host cache, with these flags and with vLLM's own large steps."""
    large = {name: replace(own, max_num_batched_tokens=8192) for name, own in tuned.stock.items()}
    grid = itertools.product(router_grid(SESSION_ROUTERS), HOST_KINDS, (tuned.stock, large))
    return [replace(peer, host_cache=host, stock=stock) for peer, host, stock in grid]


def main() -> None:
    scenario, record = agent_fleet.scenario(), {}
    with SimulationPool() as pool:
        for case in CASES:
            search = search_for(case, scenario, pool)
            search.tune()
            assert search.winner is not None and search.record is not None
            record[case] = Winner(search.winner, search.record.sessions)
            print(
                f"{case}: {search.record.turns_per_s:.3g} turns/s with {record[case]}", flush=True
            )
    RECORD.write_bytes(msgspec.json.format(msgspec.json.encode(record)) + b"\n")


if __name__ == "__main__":
    main()
