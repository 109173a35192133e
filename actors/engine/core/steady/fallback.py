"""The reasons for which a step is left to vLLM, and the engines on which every step is."""

import enum

from vllm.v1.core.sched.scheduler import Scheduler

from actors.engine.core.offloading import offloader_of
from actors.engine.core.steady.blocks import KNOWN_MANAGERS


class Fallback(enum.Enum):
    """Why a step was left to vLLM's own `schedule`. The values are a metric's labels."""

    OFF = "off"
    PREFILL = "prefill"
    NO_FREE_BLOCKS = "no_free_blocks"
    PAUSED = "paused"
    BEST_EFFORT = "best_effort"
    SPECULATIVE = "speculative"
    CONNECTOR = "connector"
    HYBRID_CACHE = "hybrid_cache"
    PIPELINE_PARALLEL = "pipeline_parallel"


def permanent_fallback(scheduler: Scheduler) -> Fallback | None:
    """The feature of this engine, if any, that rules out steady decode for every step."""
    other_connector = scheduler.connector is not None and offloader_of(scheduler) is None
    if other_connector or scheduler.ec_connector or scheduler.aux_output_connector:
        return Fallback.CONNECTOR
    if scheduler.use_pp:
        return Fallback.PIPELINE_PARALLEL
    managers = scheduler.kv_cache_manager.coordinator.single_type_managers
    if any(type(manager) not in KNOWN_MANAGERS for manager in managers):
        return Fallback.HYBRID_CACHE
    return None
