"""Tunes the peer for each case under each rule, and records the winners in `peers.json`.

A case has two: the best router, and the best split of the fleet into prefill and decode.

Run `python -m benchmarks.peers [CASE...]` after a change to the simulated peers or devices. The
file is rewritten at each new record, and a case's recorded winner is its first entrant, so a sweep
that is stopped keeps what it found.
"""

import argparse
import threading
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from benchmarks.harness import workloads
from cluster.planning.pool import SimulationPool
from scheduler.simulation.judging.capacity import Scenario
from scheduler.simulation.peers.routed import Routed
from scheduler.simulation.peers.search import PeerSearch
from scheduler.simulation.peers.split import Split
from scheduler.simulation.peers.split_search import tune_split

RECORD = Path(__file__).with_suffix(".json")
_writing = threading.Lock()


@dataclass(frozen=True)
class StockSplit(Split):
    prefill: Routed
    decode: Routed


@dataclass(frozen=True)
class Winner:
    peer: Routed
    near_rps: float
    """Where a benchmark starts its own search for this peer's capacity."""
    full_grid: bool = False
    """The sweep that found it went through the full grid."""
    split: StockSplit | None = None
    split_rps: float = 0.0


def winners() -> dict[str, Winner]:
    return msgspec.json.decode(RECORD.read_bytes(), type=dict[str, Winner])


def _record(case: str, **changes: Any) -> None:
    with _writing:
        record = winners()
        record[case] = replace(record[case], **changes) if case in record else Winner(**changes)
        draft = RECORD.with_suffix(".tmp")
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(record)) + b"\n")
        draft.replace(RECORD)


def _tune_router(case: str, scenario: Scenario, full: bool) -> None:
    search = PeerSearch(scenario, lambda peer, rps: _record(case, peer=peer, near_rps=rps))
    if before := winners().get(case):
        search.enter([before.peer], before.near_rps)
    search.tune(full)
    _record(case, full_grid=full or bool(before and before.full_grid))
    print(f"{case}: {search.capacity_rps:.4g} requests/s with {search.winner}", flush=True)


def _tune_split(case: str, scenario: Scenario) -> None:
    best = tune_split(scenario)
    _record(case, split=best.winner, split_rps=best.capacity_rps)
    print(f"{case}: {best.capacity_rps:.4g} requests/s with {best.winner}", flush=True)


def main() -> None:
    known = [*workloads.CASES, *workloads.WIDE_CASES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers")
    parser.add_argument("cases", nargs="*", metavar="CASE", default=known)
    parser.add_argument("--quick", action="store_true", help="only climb from a few likely peers")
    parser.add_argument("--only", choices=("router", "split"))
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(known):
        raise SystemExit(f"No case {min(unknown)!r}. Choose from {', '.join(known)}.")
    with SimulationPool() as pool:
        cases = {c: replace(workloads.scenario(c), runner=pool.run) for c in arguments.cases}
        if arguments.only != "split":
            pool.each(lambda case: _tune_router(case, cases[case], not arguments.quick), cases)
        if arguments.only != "router":
            pool.each(lambda case: _tune_split(case, cases[case]), cases)


if __name__ == "__main__":
    main()
