"""The time and place of the Serve replica that an actor runs in."""

import time

import ray


def now_ms() -> float:
    return time.monotonic() * 1000


def own_address() -> str:
    """The name by which other actors link to this one."""
    return ray.get_runtime_context().get_actor_name()


def node_address() -> str:
    return ray.util.get_node_ip_address()
