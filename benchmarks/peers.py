"""Tunes the peers over the whole grid, and records each workload's winner in `peers.json`.

Run it with `python -m benchmarks.peers [WORKLOAD...]` after a change to the simulated peers.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import msgspec

from benchmarks.harness import workloads
from scheduler.simulation.peers.routed import Routed
from scheduler.simulation.peers.search import best_peer

RECORD = Path(__file__).with_suffix(".json")


@dataclass(frozen=True)
class Winner:
    peer: Routed
    near_rps: float
    """Its capacity in the sweep. A benchmark starts its own search there."""


def winners() -> dict[str, Winner]:
    return msgspec.json.decode(RECORD.read_bytes(), type=dict[str, Winner])


def _tune(name: str) -> Winner:
    winner = Winner(*best_peer(workloads.scenario(name)))
    print(f"{name}: {winner.near_rps:.4g} requests/s with {winner.peer}", flush=True)
    return winner


def main() -> None:
    names = sys.argv[1:] or workloads.NAMES
    if unknown := set(names) - set(workloads.NAMES):
        raise SystemExit(f"No workload {min(unknown)!r}. Choose from {', '.join(workloads.NAMES)}.")
    record = winners() | workloads.for_each(_tune, names)
    RECORD.write_bytes(msgspec.json.format(msgspec.json.encode(record)) + b"\n")


if __name__ == "__main__":
    main()
