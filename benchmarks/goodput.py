"""Simulated capacity: Paceline with its defaults against the best tuned peer."""

from benchmarks import peers
from benchmarks.harness import workloads
from benchmarks.harness.results import Results


def run() -> Results:
    return workloads.compare(_best_peer)


def _best_peer(name: str) -> workloads.Capacity:
    winner = peers.winners()[name]
    return workloads.capacity(name, winner.peer, winner.near_rps)
