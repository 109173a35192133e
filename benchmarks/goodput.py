"""Simulated capacity: Paceline with its defaults against the best tuned peer."""

from benchmarks import peers
from benchmarks.harness import capacities
from benchmarks.harness.capacities import Entrant
from benchmarks.harness.results import Results


def run() -> Results:
    winners = peers.winners()

    def baselines(case: str) -> list[Entrant]:
        best = winners[case]
        split = [Entrant(best.split, best.split_rps)] if best.split else []
        return [Entrant(best.peer, best.near_rps), *split]

    results = capacities.compare(baselines)
    splits = (f"{c} {winners[c].split_rps:.4g}" for c in results.cases if winners[c].split)
    results.notes.append(f"The best split carried, as it was tuned: {', '.join(splits)}.")
    if unswept := [case for case in results.cases if not winners[case].full_grid]:
        results.notes.append(f"Not yet tuned over the full grid: {', '.join(unswept)}.")
    return results
