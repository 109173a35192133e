"""The one schema for the flags, `--config`, the Serve `args` and the chart's values."""

import itertools
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    model_validator,
)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_GROUP = "default"

GroupName = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9-]{0,30}[a-z0-9])?$")]


class ConfigError(ValueError):
    """A configuration that cannot be used. The message names each fault."""


class _Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        hide_input_in_errors=True,
    )


class ApiKey(_Section):
    key: SecretStr | None = Field(default=None, min_length=1)
    """The key itself. Prefer `env` wherever the configuration is stored."""
    env: str | None = Field(default=None, min_length=1)
    """The environment variable of the gateways that holds the key."""
    tenant: str | None = Field(default=None, max_length=128)
    """Its bearer's tenant. With several keys, each is its own tenant unless set."""
    best_priority: int | None = None
    """The lowest `priority` that its bearer gets. With several keys, 0 unless set."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.key is None) == (self.env is None):
            raise ValueError("give either `key` or `env`")
        return self


class Autoscaling(_Section):
    min_replicas: PositiveInt = 1
    """The fewest replicas."""
    max_replicas: PositiveInt
    """The most replicas."""
    upscale_delay_s: float = Field(default=10, ge=0)
    """How long more replicas must be needed before they are added."""
    downscale_delay_s: float = Field(default=300, ge=0)
    """How long fewer must be enough before some are drained."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_replicas > self.max_replicas:
            raise ValueError("min_replicas is above max_replicas")
        return self


class WorkerGroup(_Section):
    replicas: PositiveInt | None = None
    """How many replicas. Unset, the top-level `replicas`."""
    autoscaling: Autoscaling | None = None
    """Scales the group with its load, in place of `replicas`."""
    accelerator_type: str | None = None
    """Ray's name for the GPU type that the group runs on, such as `H100`."""
    resources: dict[str, PositiveFloat] = {}
    """Custom Ray resources that each replica takes."""
    cpus: PositiveFloat | None = None
    """Cores for each replica. Unset, CPU replicas divide their nodes evenly."""
    chunk_size: PositiveInt | None = None
    """Overrides the top-level `chunk_size`."""
    vllm_args: list[str] = []
    """vLLM flags for this group's engines, after the top-level ones."""

    @model_validator(mode="after")
    def _one_count(self) -> Self:
        if self.replicas is not None and self.autoscaling is not None:
            raise ValueError("give either `replicas` or `autoscaling`")
        return self


class Limits(_Section):
    body_bytes: PositiveInt = 64 * 2**20
    """The size of a request's body."""
    json_depth: PositiveInt = Field(default=128, le=512)
    """How deeply a body may nest."""
    prompts: PositiveInt = 1024
    """Prompts in one request."""
    n: PositiveInt = 128
    """Choices for one prompt."""
    open_requests: PositiveInt = 20_000
    """Requests that one gateway holds at a time, counting each prompt and choice."""
    queued_requests: PositiveInt = 10_000
    """Requests in the queue."""
    queued_tokens: PositiveInt = 20_000_000
    """Prompt tokens in the queue."""
    tenants: PositiveInt = 10_000
    """Tenants with requests in the queue."""
    wait_s: PositiveFloat | None = None
    """The longest stay in the queue. Unset, it follows the devices' speed."""


class Timeouts(_Section):
    drain_s: PositiveFloat = 120
    """How long a stopping worker waits for its streams, which then move."""
    gateway_drain_s: PositiveFloat = 600
    """How long a stopping gateway waits for its streams, which cannot move."""
    notice_s: float = Field(default=0, ge=0)
    """How long a stopping gateway fails `/health` and still listens, for a load balancer's sake."""
    failover_s: PositiveFloat = 300
    """How long a stream that lost its worker waits for another."""
    stall_s: float = Field(default=60, ge=2)
    """An engine is hung after this long without a step, or ten of its own steps if longer."""
    link_s: float = Field(default=10, ge=1)
    """An actor is cut off after this long without an answer."""


class Config(_Section):
    version: Literal[1] = 1
    """The version of this format."""
    model: str = Field(default=DEFAULT_MODEL, min_length=1)
    """A Hugging Face model, or a folder that every node can read."""
    vllm_args: list[str] = []
    """vLLM's own flags, one word to an item."""
    device: Literal["auto", "gpu", "cpu"] = "auto"
    """What the workers run on. `auto` takes GPUs if Ray has any."""
    replicas: PositiveInt | None = None
    """How many replicas. Unset, as many as the GPUs allow, or one on CPU."""
    gateways: PositiveInt = 1
    """How many gateways."""
    host: str = Field(default="127.0.0.1", min_length=1)
    """The address that the gateways listen on, with `port`."""
    port: int | None = Field(default=None, ge=1, le=65535)
    """The gateways' own port: 8000 under `paceline serve`. Unset, Serve's ingress alone serves."""
    gap_ms: PositiveFloat | None = None
    """The longest wait between two tokens. Unset, 50, or three quiet steps if that is longer."""
    ttft_ms: PositiveFloat = 500
    """A first token is due after this plus five times the prompt's unloaded prefill time."""
    chunk_size: PositiveInt | None = None
    """The largest prefill chunk. Unset, each worker sizes it from its memory."""
    steady_decode: bool = True
    """Builds decode-only steps on the fast path."""
    token_major_mrope: bool | None = None
    """Keeps M-RoPE positions token-major. Unset, on for CPU and off for CUDA."""
    api_keys: list[ApiKey] = []
    """With none, `PACELINE_API_KEY` or `VLLM_API_KEY` is the key, if set."""
    groups: dict[GroupName, WorkerGroup] = Field(
        default={DEFAULT_GROUP: WorkerGroup()}, min_length=1
    )
    """Worker groups by name, one for each GPU type."""
    limits: Limits = Limits()
    """Past one of these, a request gets a 4xx that names it."""
    timeouts: Timeouts = Timeouts()
    """How long to wait for what may have failed."""

    @model_validator(mode="after")
    def _usable_groups(self) -> Self:
        for name, group in self.groups.items():
            self.devices_per_replica(group)
            if len(self.groups) > 1 and not (group.replicas or group.autoscaling or self.replicas):
                raise ValueError(f"with several groups, {name} needs `replicas` or `autoscaling`")
        return self

    def devices_per_replica(self, group: WorkerGroup) -> int:
        """Ray must know this before any worker has read vLLM's flags."""
        flags = [*self.vllm_args, *group.vllm_args]
        tensor = vllm_flag(flags, "--tensor-parallel-size", "-tp") or "1"
        pipeline = vllm_flag(flags, "--pipeline-parallel-size", "-pp") or "1"
        if not (tensor.isdecimal() and pipeline.isdecimal() and int(tensor) * int(pipeline)):
            raise ValueError("a tensor- or pipeline-parallel size must be a whole number above 0")
        return int(tensor) * int(pipeline)


def vllm_flag(flags: list[str], *names: str) -> str | None:
    """The last value given to one of vLLM's flags, without the seconds that importing it takes."""
    words = [word for flag in flags for word in flag.split("=", 1)]
    values = [value for name, value in itertools.pairwise(words) if name.replace("_", "-") in names]
    return values[-1] if values else None


def validate(values: Mapping[str, Any]) -> Config:
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        faults = [
            f"{'.'.join(map(str, fault['loc'])) or 'configuration'}: "
            + ("no such setting" if fault["type"] == "extra_forbidden" else fault["msg"])
            for fault in error.errors()
        ]
        raise ConfigError("; ".join(faults).replace("Value error, ", "") + ".") from None
