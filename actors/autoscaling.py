"""The policy through which Serve scales a worker group."""

import math
from typing import Any

from ray.serve.config import AutoscalingContext

from actors.common.ray_compat import scale_down_at_once

# What a deployment's `autoscaling_config` needs beside its bounds and delays.
POLICY = {
    "policy": {"policy_function": "actors.autoscaling:by_demand"},
    "metrics_interval_s": 1,
    "look_back_period_s": 5,
}


def by_demand(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    """Scales a group to the number of replicas that admission says its load needs.

    Serve's default policy counts open calls, so it sees neither the queue nor a prompt's size.
    Admission divides the number among the group's workers, and each reports its share as `demand`.
    """
    demands = (context.aggregated_metrics or {}).get("demand", {})
    if not demands:
        return context.target_num_replicas, {}
    wanted = max(math.ceil(sum(demands.values())), context.total_num_requests > 0)
    if not wanted and any((context.aggregated_metrics or {}).get("gives_way", {}).values()):
        scale_down_at_once(context)
    if len(demands) < context.current_num_replicas:
        # A running worker has not reported yet, so the sum may be too low. Do not scale down on it.
        # A replica that is starting, or cannot be scheduled, has no share to report.
        wanted = max(wanted, context.target_num_replicas)
    return wanted, {}
