"""The time and place of the Serve replica that an actor runs in."""

import time

import ray

from actors.settings import DEFAULT_GROUP


def now_ms() -> float:
    return time.monotonic() * 1000


def own_address() -> str:
    """The name by which other actors link to this one."""
    return ray.get_runtime_context().get_actor_name()


def node_address() -> str:
    return ray.util.get_node_ip_address()


def worker_deployment(group: str) -> str:
    return "Worker" if group == DEFAULT_GROUP else f"Worker-{group}"


def group_of(deployment: str) -> str | None:
    """The worker group that a Serve deployment runs, or None if it runs another kind of actor."""
    kind, _, group = deployment.partition("-")
    return (group or DEFAULT_GROUP) if kind == "Worker" else None
