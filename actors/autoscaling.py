"""The policy through which Serve scales a worker group."""

import math
from typing import Any

from ray.serve.config import AutoscalingContext

# What a deployment's `autoscaling_config` needs beside its bounds and delays.
POLICY = {
    "policy": {"policy_function": "actors.autoscaling:by_demand"},
    "metrics_interval_s": 1,
    "look_back_period_s": 5,
}


def by_demand(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    """Serve's own policy counts open calls, and can see neither the queue nor a prompt's size.

    Admission gives each worker its part of the replicas that the load needs, and Serve collects it.
    """
    demands = (context.aggregated_metrics or {}).get("demand", {})
    if not demands:
        return context.target_num_replicas, {}
    wanted = math.ceil(sum(demands.values()))
    if len(demands) < context.target_num_replicas:
        # Some are still starting, or have yet to report: the picture is too partial to shrink on.
        wanted = max(wanted, context.target_num_replicas)
    return wanted, {}
