"""Simulated capacity: Paceline with its defaults against the best tuned peer."""

from benchmarks import peers
from benchmarks.harness import capacities
from benchmarks.harness.capacities import Entrant
from benchmarks.harness.results import Results


def run() -> Results:
    winners = peers.winners()
    results = capacities.compare(lambda case: [Entrant(winners[case].peer, winners[case].near_rps)])
    if unswept := [case for case in results.cases if not winners[case].full_grid]:
        results.notes.append(f"Not yet tuned over the full grid: {', '.join(unswept)}.")
    return results
