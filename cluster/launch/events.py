"""What `paceline serve` and its driver process say to each other."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cluster.config import Config


@dataclass(frozen=True)
class LaunchPlan:
    """The first message to the driver."""

    config: Config
    name: str
    """The name of the Ray Serve application."""
    ray_address: str | None
    """The Ray cluster to join. With None, the driver starts a private one."""
    ray_folder: Path
    """Where a private Ray keeps its sockets and logs."""


@dataclass(frozen=True)
class FinishRequests:
    """Tells the driver to close the gateways' port, and to wait for the open requests."""


@dataclass(frozen=True)
class Redeploy:
    """Tells the driver of a configuration that differs only in its adapters or aliases."""

    config: Config


@dataclass(frozen=True)
class RayStarted:
    vital_pids: list[int]
    """The processes without which Ray is dead on this machine."""


@dataclass(frozen=True)
class StageBegan:
    description: str


@dataclass(frozen=True)
class StillWaiting:
    """The start is slow."""

    parts: str


@dataclass(frozen=True)
class Serving:
    cluster: dict[str, Any]
    """What `GET /cluster` returned once every replica and gateway had joined."""


@dataclass(frozen=True)
class RequestsFinished:
    """The answer to `FinishRequests`."""


@dataclass(frozen=True)
class DriverFailed:
    reason: str


DriverEvent = RayStarted | StageBegan | StillWaiting | Serving | RequestsFinished | DriverFailed
