"""Paceline against tuned `vllm serve` replicas behind `vllm-router`, all really running.

`python -m benchmarks.head_to_head cpu|gpu FINALISTS` is the longer sweep, for one of the two.
"""

import sys
from dataclasses import replace

from benchmarks import servers
from benchmarks.arena import Arena, scaled_blend
from benchmarks.results import Results
from cluster.profiles import H100
from scheduler.messages import Targets

# Two cores cannot feed two H100s and a load generator, so the clock is slowed for both sides.
SLOWDOWN = 2


def cpu() -> Arena:
    return Arena(
        "cpu",
        "measured",
        scaled_blend(requests=100, shrink_prompts=16, shrink_outputs=16, longest=4096),
        Targets(gap_ms=300),
        flags=["--max-model-len", "4096", "--kv-cache-memory-bytes", str(2**30)],
        budgets=(16, 24, 32, 48, 64, 96, 128),
    )


def gpu() -> Arena:
    return Arena(
        "gpu",
        "modelled GPU",
        scaled_blend(requests=300, shrink_prompts=1, shrink_outputs=4, longest=131_072),
        Targets(gap_ms=50 * SLOWDOWN, ttft_ms=500 * SLOWDOWN),
        flags=servers.modelled_flags(slowdown=SLOWDOWN, noise=0.03),
        budgets=(256, 384, 512, 768, 1024, 1536, 2048),
        default_budget=8192,
        profile=servers.slowed(H100, SLOWDOWN),
    )


def run() -> Results:
    real, modelled = cpu().contest(), gpu().contest()
    return Results(real.cases | modelled.cases, real.notes + modelled.notes)


if __name__ == "__main__":
    arena = {"cpu": cpu, "gpu": gpu}[sys.argv[1]]()
    replace(arena, finalists=int(sys.argv[2])).contest().show("head-to-head")
