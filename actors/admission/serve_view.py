"""What only Serve's controller knows: the replicas that have no engine yet, and why."""

import asyncio
import contextlib
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import ray
from ray import serve

from actors.common import ray_compat
from actors.config.deployments import GATEWAYS, group_of
from scheduler.admission.room import TOKEN_AMOUNT, Deployed, Resources, places

FRESH_S = 1.0
# The controller may be restarting. Whoever asked then gets the last answer.
PATIENCE_S = 0.5


@dataclass
class ServeView:
    groups: dict[str, Deployed] = field(default_factory=dict)
    starting: dict[str, int] = field(default_factory=dict)
    """By group, the replicas that are waiting for a GPU, loading their weights or calibrating."""
    troubles: dict[str, str] = field(default_factory=dict)
    """What a group or the gateways lack, or why they have failed to start."""
    gateways_changing: bool = False
    nodes: list[Resources] = field(default_factory=list)


class ServeWatch:
    """Holds the latest answer, and at most one question to the controller."""

    def __init__(self) -> None:
        self._known = ServeView()
        self._known_s = -math.inf
        self._asking: asyncio.Task[None] | None = None

    async def latest(self) -> ServeView:
        if self._asking is None and time.monotonic() > self._known_s + FRESH_S:
            self._asking = asyncio.create_task(self._ask())
            await asyncio.wait([self._asking], timeout=PATIENCE_S)
        return self._known

    async def fresh(self) -> ServeView:
        """The answer to a question that is asked after this call, however long that takes."""
        if self._asking is not None:
            await self._asking
        self._asking = self._asking or asyncio.create_task(self._ask())
        await self._asking
        return self._known

    async def _ask(self) -> None:
        # Ray raises errors of many kinds while its controller is away.
        with contextlib.suppress(Exception):
            self._known = await asyncio.to_thread(view_of, serve.get_replica_context().app_name)
        self._known_s, self._asking = time.monotonic(), None


def view_of(application: str) -> ServeView:
    view = ServeView(nodes=[node["Resources"] for node in ray.nodes() if node["Alive"]])
    for name, deployment in ray_compat.deployments(application).items():
        trouble = ray_compat.startup_failure(deployment["message"])
        if name == GATEWAYS:
            view.gateways_changing = deployment["status"] in ("UPDATING", "DEPLOY_FAILED")
            view.troubles |= {GATEWAYS: trouble} if trouble else {}
        if (group := group_of(name)) is None:
            continue
        view.groups[group] = deployed = _deployed(deployment)
        gang = deployment["deployment_config"].get("gang_scheduling_config") or {"gang_size": 1}
        if starting := sum(replica["state"] == "STARTING" for replica in deployment["replicas"]):
            view.starting[group] = -(-starting // gang["gang_size"])
        if deployed.has_unplaced and ray_compat.lacks_room(application, name, deployment):
            trouble = lack(deployed.needs, gang["gang_size"], view.nodes, ray.available_resources())
        view.troubles |= {group: trouble} if trouble else {}
    return view


def needs_of(actor_options: dict[str, Any]) -> Resources:
    needs = {"GPU": actor_options.get("num_gpus"), "CPU": actor_options.get("num_cpus")}
    if kind := actor_options.get("accelerator_type"):
        needs[f"accelerator_type:{kind}"] = 0.001
    needs |= actor_options.get("resources") or {}
    return {name: amount for name, amount in needs.items() if amount}


def _deployed(deployment: dict[str, Any]) -> Deployed:
    config, replicas = deployment["deployment_config"], deployment["replicas"]
    return Deployed(
        needs_of(config["ray_actor_options"]),
        [replica["replica_id"] for replica in replicas if replica["state"] != "STOPPING"],
        has_unplaced=any(r["state"] == "STARTING" and not r.get("node_id") for r in replicas),
        has_stopping=any(replica["state"] == "STOPPING" for replica in replicas),
        may_sleep=(config.get("autoscaling_config") or {}).get("min_replicas") == 0,
    )


def lack(needs: Resources, workers: int, nodes: Sequence[Resources], free: Resources) -> str:
    """Why a replica of this many equal workers has no place."""
    shown = [name for name, amount in needs.items() if amount >= TOKEN_AMOUNT or ":" in name]

    def listed(resources: Resources) -> str:
        return " and ".join(f"{resources.get(name, 0):g} {name}" for name in shown) or "a core"

    each = f"{workers} workers at once, each with " if workers > 1 else ""
    wanted = f"A replica needs {each}{listed(needs)} on one node."
    if (room := places(needs, nodes)) < workers:
        return f"{wanted} The cluster's nodes are large enough for {room:g}."
    return f"{wanted} Others use the room: the whole cluster has {listed(free)} free."
