"""What each actor is told at start-up.

Each `Section` is also a part of the configuration, in `cluster.config`. Their
docstrings are the descriptions in docs/configuration.md and in the chart's schema.
"""

import contextlib
import difflib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    model_validator,
)
from pydantic_core import ErrorDetails

from actors.common.live import LiveSettings
from actors.common.messages import ModelTerms
from actors.config.layout import Layout
from scheduler.admission.queue.bounds import QueueLimits
from scheduler.targets import DEFAULT_CLASS, FLEX_CLASS, ServiceClass, Targets

DEFAULT_GROUP = "default"


class StartupError(Exception):
    """Paceline cannot start, or cannot keep running. The message alone tells the user why."""


class HostCacheError(Exception):
    """An engine with a host cache did not start, and one without might."""


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
    )


def describe(fault: ErrorDetails) -> str:
    """One of a section's faults, with its place. It never quotes a value."""
    problem = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "extra_forbidden":
        problem = "no such setting"
    elif fault["type"] == "string_type" and not isinstance(fault["input"], list | dict | None):
        # Serve and Helm parse their files themselves, and by then 0123 has become 83.
        problem = "write it in quotes, or YAML does not keep it as typed"
    return ": ".join(filter(None, [".".join(map(str, fault["loc"])), problem]))


ClassName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,31}$")]
CacheScope = Annotated[str, Field(min_length=1, max_length=128)]


class ClassTargets(Section):
    gap_ms: PositiveFloat | None = None
    """This class's target inter-token latency (ITL). The default is the top-level `gap_ms`."""
    ttft_ms: PositiveFloat | None = None
    """This class's target time to first token (TTFT). The default is the top-level `ttft_ms`."""
    best_effort: bool = False
    """The class has no targets, and gets only the time and memory that no other class needs."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.best_effort and (self.gap_ms or self.ttft_ms):
            raise ValueError("a best-effort class has no `gap_ms` or `ttft_ms`")
        return self


def _no_built_in_is_redefined(classes: dict[str, ClassTargets]) -> dict[str, ClassTargets]:
    if DEFAULT_CLASS in classes:
        raise ValueError(f"the class {DEFAULT_CLASS} takes the top-level `gap_ms` and `ttft_ms`")
    if FLEX_CLASS in classes and not classes[FLEX_CLASS].best_effort:
        raise ValueError(f"the class {FLEX_CLASS} is always best-effort")
    return classes


# Each class is a label of several metrics, and goes into every grant.
Classes = Annotated[
    dict[ClassName, ClassTargets], Field(max_length=32), AfterValidator(_no_built_in_is_redefined)
]


class TargetSettings(Section):
    """What can change while the cluster runs, as the `user_config` of `Admission`."""

    gap_ms: PositiveFloat | None = None
    """Target inter-token latency (ITL). Default: 50, or three one-stream decode steps if longer."""
    ttft_ms: PositiveFloat = 500
    """Target time to first token (TTFT). A prompt also gets 5 times its prefill time when idle."""
    classes: Classes = Field(default={})
    """Service classes by name. `default`, with the two targets above, and `flex` always exist."""

    @property
    def targets(self) -> Targets:
        classes = {name: ServiceClass(**dict(own)) for name, own in self.classes.items()}
        return Targets(self.gap_ms, self.ttft_ms, classes)


class ApiKey(Section):
    key: SecretStr | None = None
    """The key itself. If the configuration is stored anywhere, use `env` instead."""
    env: str | None = Field(default=None, min_length=1)
    """The environment variable that holds the key, on the gateways' nodes."""
    file: str | None = Field(default=None, min_length=1)
    """The file that holds the key, on the gateways' nodes. They read it again every 2 s."""
    name: str | None = Field(default=None, min_length=1, max_length=128)
    """What messages and the request log call this key. The default is its `env` or `file`."""
    tenant: str | None = Field(default=None, max_length=128)
    """The tenant of this key's requests. Default: its own, which is `key-` and its name or hash."""
    cache_scope: CacheScope | None = None
    """Keys with the same scope share their caches. The default is the key's tenant."""
    admin: bool | None = None
    """It sees all tenants' series, and with no `tenant` may send X-Tenant. Default: an only key."""
    best_priority: int | None = None
    """The most urgent (lowest) `priority` that this key may ask for. With several keys, 0."""
    classes: list[ClassName] | None = Field(default=None, min_length=1)
    """The service classes that this key may use, its default first. Unset, it may use any."""
    weight: float = Field(default=1, ge=0.001, le=1000)
    """Its tenant's share of a busy cluster, against the other tenants' weights."""
    tokens_per_minute: PositiveInt | None = None
    """The most prompt and output tokens that this key may use in a minute, over all gateways."""
    requests_per_minute: PositiveInt | None = None
    """The most requests that this key may send in a minute, over all gateways."""
    models: list[str] | None = Field(default=None, min_length=1)
    """The models, adapters and aliases that this key may use and see. Unset, it may use any."""

    @model_validator(mode="before")
    @classmethod
    def _known_settings(cls, given: Any) -> Any:
        """pydantic's own error would quote an unknown setting, which may be a mistyped key."""
        advice = "write each key as `{key: KEY}` or `{env: VARIABLE}`"
        if not isinstance(given, dict):
            raise ValueError(advice)
        known = list(cls.model_fields)
        for name in (name for name in given if name not in known):
            # YAML reads `{key:s3cret}`, which lacks a space, as a setting with no value.
            beside_a_key = given.keys() & {"key", "env", "file"}
            safe = beside_a_key or difflib.get_close_matches(str(name), known, cutoff=0.65)
            quoted = safe and given[name] is not None
            raise ValueError(f"{name}: no such setting" if quoted else advice)
        return given

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if [self.key, self.env, self.file].count(None) != 2:
            raise ValueError("give either `key` or `env` or `file`")
        if self.key is not None and not self.reveal():
            raise ValueError("`key` is empty")
        return self

    @property
    def label(self) -> str | None:
        return self.name or self.env or self.file

    @property
    def source(self) -> tuple[str, str]:
        """The setting that gives the key, and its value."""
        if self.key is not None:
            return "key", self.key.get_secret_value()
        return ("env", self.env) if self.env else ("file", str(self.file))

    def reveal(self) -> str:
        """The key as a client sends it, with no white space around it. Empty if it is missing."""
        secret = self.key.get_secret_value() if self.key else os.environ.get(self.env or "", "")
        if self.file is not None:
            with contextlib.suppress(OSError, UnicodeDecodeError):
                secret = Path(self.file).read_text(encoding="utf-8-sig")
        return secret.strip()


class Limits(Section):
    body_bytes: PositiveInt = 64 * 2**20
    """The largest request body, in bytes."""
    json_depth: PositiveInt = Field(default=128, le=512)
    """The most levels of nested arrays and objects in a request body."""
    json_items: PositiveInt = 1_000_000
    """The most arrays, objects and strings in a request body."""
    upload_s: PositiveFloat = 30
    """How long a body may stall, or fall behind a pace of 10 kB a second."""
    memory_bytes: int | None = Field(default=None, ge=1 << 20)
    """What one gateway may hold for requests. Default: a quarter of its cgroup's, up to 8 GiB."""
    grammar_bytes: PositiveInt = 1 << 20
    """The largest JSON schema, regular expression or grammar that output is held to."""
    grammar_properties: PositiveInt = 1000
    """The most properties of one object in such a schema."""
    grammar_s: PositiveFloat = 10
    """The most CPU time that a grammar may take to compile, in a gateway's trial."""
    prompts: PositiveInt = 1024
    """The most prompts in one request."""
    n: PositiveInt = 128
    """The largest `n`, which is the number of completions for one prompt."""
    open_requests: PositiveInt = 20_000
    """The most requests open on one gateway. Each completion of each prompt counts as one."""
    queued_requests: PositiveInt = 10_000
    """The most requests in the queue."""
    queued_tokens: PositiveInt = 20_000_000
    """The most prompt tokens in the queue."""
    tenants: PositiveInt = 10_000
    """The most tenants that have requests in the queue at one time."""
    wait_s: PositiveFloat | None = None
    """The longest wait in the queue. By default it is longer on slower devices, and in outages."""

    def for_gateways(self) -> "Limits":
        """Without those that only admission reads."""
        others = "queued_requests", "queued_tokens", "tenants", "wait_s"
        return Limits(**self.model_dump(exclude=set(others)))

    def for_queue(self) -> QueueLimits:
        """Those that admission enforces. The gateways enforce the others."""
        wait_ms = None if self.wait_s is None else self.wait_s * 1000
        return QueueLimits(self.queued_requests, self.queued_tokens, self.tenants, wait_ms)


class Timeouts(Section):
    drain_s: PositiveFloat = 120
    """How long a stopping worker lets its streams finish. The rest then move to other workers."""
    gateway_drain_s: PositiveFloat = 600
    """How long a stopping gateway lets its streams finish. The rest are then cut off."""
    notice_s: float = Field(default=0, ge=0)
    """How long a load balancer needs to notice that a gateway has started, or is stopping."""
    failover_s: PositiveFloat = 300
    """How long a stream that has lost its worker waits for another before it fails."""
    stall_s: float = Field(default=60, ge=2)
    """An engine is replaced after this long without a step, or after ten step times if longer."""
    link_s: float = Field(default=10, ge=1)
    """An actor counts another as lost after this long without an answer from it."""


@dataclass(frozen=True)
class Place:
    """Where an engine is in its replica, and where it meets the replica's other engines."""

    node: int = 0
    rank: int = 0
    number: int = 0
    """Among all `engines`. The first listens for the others."""
    engines: int = 1
    host: str = ""
    port: int = 0


@dataclass(frozen=True)
class EngineSettings:
    model: str
    vllm_args: list[str]
    targets: Targets
    gpus: int
    """How many of its node's GPUs are its own. 0 means that it runs on the CPU."""
    node_share: float
    """The fraction of its node's cores and memory that the engine may use."""
    chunk_size: int | None
    steady_decode: bool
    token_major_mrope: bool | None
    host_cache_bytes: int | None = None
    """None sizes it from the node's memory, on a GPU. 0 turns it off."""
    host_cache_fault: str | None = None
    """Why it was turned off, if an engine has failed to start with one."""
    speech: bool = False
    place: Place = Place()

    @property
    def layout(self) -> Layout:
        return Layout.of(self.vllm_args)


@dataclass(frozen=True)
class SpeakerSettings:
    model: str
    vllm_args: list[str]
    gpus: int
    node_share: float


@dataclass(frozen=True)
class GroupSettings:
    name: str
    max_model_len: str | None
    """Its --max-model-len as it was typed, if it or its model has one."""


@dataclass(frozen=True)
class ModelSettings:
    terms: ModelTerms
    model: str
    vllm_args: list[str]
    groups: list[GroupSettings]
    lora_groups: Sequence[Sequence[str]] = ()
    """Each group's own flags, if any group has some for LoRA. An adapter must suit every group."""
    speech: bool = False


@dataclass(frozen=True)
class GatewaySettings:
    models: list[ModelSettings]
    host: str
    port: int | None
    api_keys: list[ApiKey]
    limits: Limits
    targets: Targets
    request_log: str | None
    api_keys_file: str | None = None
    cache_scope: str | None = None
    metrics_key_env: str | None = None
    live: LiveSettings = field(default_factory=LiveSettings)
    """As they were when this gateway was asked for."""
