"""How many gateways a cluster gets, unless the configuration says."""

import math

# What one gateway is taken to stream on a core of its own. `token-path` checks it (`one-gateway`).
GATEWAY_TOKENS_PER_S = 6_400
# A busy GPU replica: 256 streams at the default gap of 50 ms.
REPLICA_TOKENS_PER_S = 5_120
# Gateways take at most a quarter of their node's cores, because engines run there too.
CORES_PER_GATEWAY = 4


def gateways_for(gpu_replicas: int, cores: float) -> int:
    """CPU replicas do not count: one gateway keeps up with many of them."""
    needed = math.ceil(gpu_replicas * REPLICA_TOKENS_PER_S / GATEWAY_TOKENS_PER_S)
    return max(min(needed, int(cores // CORES_PER_GATEWAY)), 1)
