"""Simulated: one fleet for several kinds of traffic, against split fleets and vLLM's priorities."""

from benchmarks.harness import batch_fill, two_paces
from benchmarks.harness.results import Results
from cluster.planning.pool import SimulationPool


def run() -> Results:
    with SimulationPool() as pool:
        parts = pool.each(lambda part: part(pool), [batch_fill.run, two_paces.run])
    notes = [note for part in parts for note in part.notes]
    notes.append("Step times rest on kernels timed by NVIDIA. Paceline has not run on those GPUs.")
    return Results({name: case for part in parts for name, case in part.cases.items()}, notes)
