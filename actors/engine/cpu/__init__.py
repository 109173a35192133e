"""A vLLM platform that runs the CUDA wheel on a machine with no accelerator.

Every process that imports vLLM imports this file, so it imports nothing heavy at the top.
"""

import os

WORKER = "actors.engine.cpu.worker.CpuWorker"

# As CUDA_VISIBLE_DEVICES, this hides every GPU. So does an empty value, but vLLM takes that for a
# passing state of a Ray actor, and loads Triton all the same.
NO_GPUS = "-1"


def detect() -> str | None:
    """The platform's class, unless vLLM has a platform of its own that this process may use."""
    from vllm.platforms import builtin_platform_plugins

    # vLLM's probes ask the driver, which also counts the GPUs that are hidden from this process.
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", NO_GPUS)
    for name, probe in builtin_platform_plugins.items():
        try:
            if (name == "cpu" or not hidden) and probe() is not None:
                return None
        except Exception:  # vLLM, too, takes a probe that raises to have found nothing.
            continue
    return "actors.engine.cpu.platform.PortableCpuPlatform"
