"""Tunes the peer for each case under each rule, and records the winners in `peers.json`.

Run `python -m benchmarks.peers [WORKLOAD...]` after a change to the simulated peers or devices. The
file is rewritten at each new record, and a case's recorded winner is its first entrant, so a sweep
that is stopped keeps what it found.
"""

import argparse
import threading
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from benchmarks.harness import workloads
from cluster.planning.pool import SimulationPool
from scheduler.simulation.judging.capacity import Scenario
from scheduler.simulation.peers.routed import Routed
from scheduler.simulation.peers.search import PeerSearch

RECORD = Path(__file__).with_suffix(".json")
_writing = threading.Lock()


@dataclass(frozen=True)
class Winner:
    peer: Routed
    near_rps: float
    """Where a benchmark starts its own search for this peer's capacity."""
    full_grid: bool = False
    """The sweep that found it went through the full grid."""


def winners() -> dict[str, Winner]:
    return msgspec.json.decode(RECORD.read_bytes(), type=dict[str, Winner])


def _record(case: str, winner: Winner) -> None:
    with _writing:
        record = winners() | {case: winner}
        in_order = {name: record[name] for name in workloads.CASES if name in record}
        draft = RECORD.with_suffix(".tmp")
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(in_order)) + b"\n")
        draft.replace(RECORD)


def _tune(case: str, scenario: Scenario, full: bool) -> None:
    search = PeerSearch(scenario, lambda peer, rate_rps: _record(case, Winner(peer, rate_rps)))
    if before := winners().get(case):
        search.enter([before.peer], before.near_rps)
    search.tune(full)
    assert search.winner is not None
    _record(case, Winner(search.winner, search.capacity_rps, full))
    print(f"{case}: {search.capacity_rps:.4g} requests/s with {search.winner}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers")
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", default=workloads.NAMES)
    parser.add_argument("--quick", action="store_true", help="only climb from a few likely peers")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(workloads.NAMES):
        raise SystemExit(f"No workload {min(unknown)!r}. Choose from {', '.join(workloads.NAMES)}.")
    with SimulationPool() as pool:
        scenarios = {
            case: replace(workloads.scenario(case), runner=pool.run)
            for name in arguments.names
            for case in (name, name + workloads.MEAN_GAP)
        }
        pool.each(lambda case: _tune(case, scenarios[case], not arguments.quick), scenarios)


if __name__ == "__main__":
    main()
