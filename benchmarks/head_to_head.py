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
SLOWDOWN = 3


def cpu() -> Arena:
    """One core takes about four times as long as an H100 over a step, and 64 over a token."""
    return Arena(
        "cpu",
        "measured",
        scaled_blend(requests=200, shrink_prompts=16, shrink_outputs=8, longest=8192),
        Targets(gap_ms=50 * 4, ttft_ms=500 * 4),
        flags=["--max-model-len", "8192", "--kv-cache-memory-bytes", str(2**32)],
        budgets=(32, 48, 64, 96, 128, 192, 256),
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
