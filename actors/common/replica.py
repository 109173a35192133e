"""The names of the Serve replica that an actor runs in."""

import ray


def own_address() -> str:
    """The name by which other actors link to this one."""
    return ray.get_runtime_context().get_actor_name()


def node_address() -> str:
    return ray.util.get_node_ip_address()
