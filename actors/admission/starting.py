"""The replicas that have no engine yet, which only Serve's controller knows of."""

import asyncio
import contextlib
import math
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import ray
from ray import serve

from actors.common import ray_compat
from actors.config.deployments import group_of

FRESH_S = 1.0
# The controller may be restarting. Whoever asked then gets the last answer.
PATIENCE_S = 0.5
# A worker that reserves no cores asks for less than this, only so that Serve can place its gang.
TOKEN_AMOUNT = 0.01

Resources = Mapping[str, float]


class Starting(NamedTuple):
    """Both are by worker group."""

    replicas: dict[str, int]
    """These are waiting for a GPU, loading their weights or calibrating."""
    troubles: dict[str, str]
    """What they lack, or why they have failed to start."""


class StartingReplicas:
    """Holds the latest answer, and at most one question to the controller."""

    def __init__(self) -> None:
        self._known = Starting({}, {})
        self._known_s = -math.inf
        self._asking: asyncio.Task[None] | None = None

    async def latest(self) -> Starting:
        if self._asking is None and time.monotonic() > self._known_s + FRESH_S:
            self._asking = asyncio.create_task(self._ask())
            await asyncio.wait([self._asking], timeout=PATIENCE_S)
        return self._known

    async def _ask(self) -> None:
        # Ray raises errors of many kinds while its controller is away.
        with contextlib.suppress(Exception):
            self._known = await asyncio.to_thread(starting_in, serve.get_replica_context().app_name)
        self._known_s, self._asking = time.monotonic(), None


def starting_in(application: str) -> Starting:
    starting = Starting({}, {})
    for name, deployment in serve.status().applications[application].deployments.items():
        if (group := group_of(name)) is None:
            continue
        trouble = ray_compat.startup_trouble(deployment.message)
        if workers := deployment.replica_states.get("STARTING"):
            gangs = ray_compat.gangs(application, name)
            starting.replicas[group] = -(-workers // (len(gangs[0]["bundles"]) if gangs else 1))
            if unplaced := [gang["bundles"] for gang in gangs if gang["state"] == "PENDING"]:
                nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
                trouble = lack([*unplaced[0].values()], nodes, ray.available_resources())
        if trouble:
            starting.troubles[group] = trouble
    return starting


def lack(workers: Sequence[Resources], nodes: Sequence[Resources], free: Resources) -> str:
    """Why a gang of equal workers has no place."""
    each = {name: amount for name, amount in workers[0].items() if amount >= TOKEN_AMOUNT}

    def listed(resources: Resources) -> str:
        return " and ".join(f"{resources.get(name, 0):g} {name}" for name in each) or "a core"

    needs = f"A replica needs {len(workers)} workers at once, each with {listed(each)} on one node."
    room = sum(min(node.get(name, 0) // n for name, n in workers[0].items()) for node in nodes)
    if room < len(workers):
        return f"{needs} The cluster's nodes are large enough for {room:g}."
    return f"{needs} Others use the room: the whole cluster has {listed(free)} free."
