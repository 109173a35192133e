"""Paceline against tuned `vllm serve` replicas behind `vllm-router`, all really running.

`python -m benchmarks.head_to_head cpu|gpu FINALISTS` is the longer sweep, for one of the two.
"""

import argparse
import math
import statistics
import timeit
from dataclasses import replace

import torch

from actors.engine.cpu.platform import PortableCpuPlatform
from benchmarks.harness import servers
from benchmarks.harness.arena import Arena
from benchmarks.harness.modelled_gpu.presets import preset
from benchmarks.harness.results import Results
from benchmarks.harness.workloads import scaled_blend
from scheduler.targets import Targets

# Two cores cannot feed two H100s and a load generator, so the clock is slowed for both sides.
SLOWDOWN = 3
# Targets that suit an H100 suit a core when multiplied by this over the core's GFLOPS.
H100_IN_CORE_GFLOPS = 1200


def _core_gflops() -> float:
    """Of one thread's matrix products, in the type that the engine would choose."""
    size, threads = 1024, torch.get_num_threads()
    square = torch.randn(size, size).to(PortableCpuPlatform().supported_dtypes[0])
    torch.set_num_threads(1)
    times_s = timeit.repeat(lambda: square @ square, number=1, repeat=100)
    torch.set_num_threads(threads)
    return 2 * size**3 / statistics.median(times_s) / 1e9


def cpu() -> Arena:
    """One rule scales it to any core: the requests are fixed, and the targets follow its speed."""
    gflops = _core_gflops()
    slowdown = math.ceil(H100_IN_CORE_GFLOPS / gflops)
    return Arena(
        "cpu",
        "measured",
        scaled_blend(requests=200, shrink_prompts=16, shrink_outputs=8, longest=8192),
        Targets(gap_ms=50 * slowdown, ttft_ms=500 * slowdown),
        flags=["--max-model-len", "8192", "--kv-cache-memory-bytes", str(2**30)],
        budgets=(24, 32, 48, 64, 96, 128, 192),
        notes=[f"cpu: at {gflops:.0f} GFLOPS a core, the targets are {slowdown} times an H100's."],
    )


def gpu() -> Arena:
    dense = preset("dense")
    return Arena(
        "gpu",
        "modelled GPU",
        scaled_blend(requests=300, shrink_prompts=1, shrink_outputs=4, longest=131_072),
        Targets(gap_ms=50 * SLOWDOWN, ttft_ms=500 * SLOWDOWN),
        flags=servers.modelled_flags(slowdown=SLOWDOWN, **dense),
        budgets=(384, 512, 768, 1024, 1280, 1536, 2048),
        default_budget=8192,
        profile=servers.slowed(dense["profile"], SLOWDOWN),
    )


def run() -> Results:
    real, modelled = cpu().contest(), gpu().contest()
    return Results(real.cases | modelled.cases, real.notes + modelled.notes)


if __name__ == "__main__":
    arenas = {"cpu": cpu, "gpu": gpu}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.head_to_head")
    parser.add_argument("arena", choices=arenas)
    parser.add_argument("finalists", type=int, help="how many of the peer's settings to run")
    asked = parser.parse_args()
    replace(arenas[asked.arena](), finalists=asked.finalists).contest().show("head-to-head")
