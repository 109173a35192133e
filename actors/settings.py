"""What each actor is told at start-up. `cluster.config` has the defaults and checks the values."""

from dataclasses import dataclass, field

from scheduler.targets import Targets


class StartupError(Exception):
    """An actor cannot start, for a reason that its message gives in full."""


@dataclass(frozen=True)
class EngineSettings:
    model: str
    vllm_args: list[str]
    targets: Targets
    gpus: int
    node_share: float
    """The part of its node's cores and memory that a CPU engine may use."""
    chunk_size: int | None
    steady_decode: bool
    token_major_mrope: bool | None


@dataclass(frozen=True)
class Timeouts:
    drain_s: float
    gateway_drain_s: float
    notice_s: float
    failover_s: float
    stall_s: float
    link_s: float


@dataclass(frozen=True)
class ApiKey:
    """A secret, or the environment variable that holds it, and what its bearer may do."""

    secret: str | None = field(default=None, repr=False)
    env: str | None = None
    tenant: str | None = None
    best_priority: int | None = None


@dataclass(frozen=True)
class RequestLimits:
    body_bytes: int
    json_depth: int
    prompts: int
    n: int
    open_requests: int


@dataclass(frozen=True)
class GatewaySettings:
    model: str
    vllm_args: list[str]
    host: str
    port: int | None
    api_keys: list[ApiKey]
    limits: RequestLimits
