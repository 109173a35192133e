"""Simulated capacity: what admission adds, against LMetric routing over Paceline's own workers."""

from benchmarks.harness import capacities, workloads
from benchmarks.harness.capacities import Entrant
from benchmarks.harness.results import Results
from scheduler.simulation.peers.grids import router_grid


def run() -> Results:
    return capacities.compare(_lmetric)


def _lmetric(case: str) -> list[Entrant]:
    mixed_fleet = len(set(workloads.scenario(case).fleet)) > 1
    return [Entrant(peer) for peer in router_grid(["lmetric"], mixed_fleet)]
