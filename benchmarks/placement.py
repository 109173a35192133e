"""Simulated capacity: what admission adds, against LMetric routing over Paceline's own workers."""

from benchmarks.harness import workloads
from benchmarks.harness.results import Results
from scheduler.simulation.peers.routed import Routed


def run() -> Results:
    return workloads.compare(_best_lmetric)


def _best_lmetric(name: str) -> workloads.Capacity:
    routers = [Routed("lmetric")]
    if len(set(workloads.scenario(name).fleet)) > 1:
        routers += Routed("lmetric", weighted=True), Routed("lmetric", fastest_only=True)
    return max((workloads.capacity(name, r) for r in routers), key=lambda found: found.rate_rps)
