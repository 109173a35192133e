"""The names of the Serve replica that an actor runs in."""

import ray
from ray import serve

from actors.common.ray_compat import sibling_address


def own_address() -> str:
    """The name by which other actors link to this one."""
    return ray.get_runtime_context().get_actor_name()


def node_address() -> str:
    return ray.util.get_node_ip_address()


def place_in_gang() -> tuple[int, str]:
    """This replica's number in its gang, and the address of the gang's first."""
    gang = serve.get_replica_context().gang_context
    if gang is None:
        return 0, own_address()
    return gang.rank, sibling_address(own_address(), gang.member_replica_ids[0])
