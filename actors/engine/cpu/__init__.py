"""A vLLM platform that runs the CUDA wheel on a machine with no accelerator.

Every process that imports vLLM imports this file, so it imports nothing at the top.
"""

WORKER = "actors.engine.cpu.worker.CpuWorker"


def detect() -> str | None:
    """The platform's class, unless vLLM has a platform of its own for this machine."""
    from vllm.platforms import builtin_platform_plugins

    for probe in builtin_platform_plugins.values():
        try:
            if probe() is not None:
                return None
        except Exception:  # vLLM, too, takes a probe that raises to have found nothing.
            continue
    return "actors.engine.cpu.platform.PortableCpuPlatform"
