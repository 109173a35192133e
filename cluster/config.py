"""The one schema for the flags, `--config`, the Serve `args` and the chart's values."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from actors.config import vllm_flags
from actors.config.deployments import worker_deployment
from actors.config.host_cache import HostCacheSize
from actors.config.layout import Layout
from actors.config.settings import (
    DEFAULT_GROUP,
    ApiKey,
    CacheScope,
    Limits,
    Section,
    TargetSettings,
    Timeouts,
    describe,
)
from actors.config.shared_caches import mixing_fault
from actors.config.vllm_flags import values_at
from actors.config.yaml_files import NAME_FLAGS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

GroupName = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9-]{0,30}[a-z0-9])?$")]
ServedName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.:/@+-]{0,127}$")]


class ConfigError(ValueError):
    """A configuration that cannot be used. The message names each fault."""

    def __init__(self, *faults: str, settings: Collection[object] = ()) -> None:
        """`settings` are the top-level keys that are at fault, where that is known."""
        super().__init__(" ".join(faults))
        self.faults = list(faults)
        self.settings = settings


class Autoscaling(Section):
    min_replicas: NonNegativeInt = 1
    """The group never shrinks below this many replicas. At 0, a request wakes it."""
    max_replicas: PositiveInt
    """The group never grows above this many replicas."""
    upscale_delay_s: float = Field(default=10, ge=0)
    """Replicas are added once the load has needed more of them for this long."""
    downscale_delay_s: float = Field(default=300, ge=0)
    """Replicas are removed once fewer would have been enough for this long."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_replicas > self.max_replicas:
            raise ValueError("min_replicas is above max_replicas")
        return self


def _numbers_as_words(words: Any) -> Any:
    """Serve and Helm parse their files themselves. A count survives that, but 0123 becomes 83."""
    if not isinstance(words, list | tuple):
        return words  # The field's own check reports this, and any word that is left as it is.
    typed, is_name = [], False
    for word in words:
        if isinstance(word, str) and vllm_flags.is_flag(word):
            is_name = any(flag.matches(word) for flag in NAME_FLAGS)
        typed.append(str(word) if type(word) in (int, float) and not is_name else word)
    return typed


Flags = Annotated[list[str], BeforeValidator(_numbers_as_words)]


def _no_keys(words: list[str]) -> list[str]:
    if vllm_flags.split_api_keys(words)[0]:
        raise ValueError("keys apply to the whole cluster, so put them in `api_keys`")
    return words


def _one_count(section: Any) -> Any:
    if section.replicas is not None and section.autoscaling is not None:
        raise ValueError("give either `replicas` or `autoscaling`")
    return section


class Group(Section):
    replicas: PositiveInt | None = None
    """The number of replicas in this group. The default is the top-level `replicas`."""
    autoscaling: Autoscaling | None = None
    """Scales the group with its load, in place of `replicas`."""
    accelerator_type: str | None = None
    """Ray's name for the GPU type that the group runs on, such as `H100`."""
    resources: dict[str, PositiveFloat] = Field(default={})
    """Custom Ray resources that each replica reserves, as names and amounts."""
    cpus: PositiveFloat | None = None
    """CPU cores reserved for each replica. By default, CPU replicas share a node equally."""

    _one_count = model_validator(mode="after")(_one_count)


class WorkerGroup(Group):
    chunk_size: PositiveInt | None = None
    """Overrides the top-level `chunk_size`."""
    host_cache: HostCacheSize | None = None
    """Overrides its model's `host_cache`."""
    vllm_args: Flags = Field(default=[])
    """vLLM flags for this group's engines, after the top-level ones."""

    _no_keys = field_validator("vllm_args")(_no_keys)


def _switch(value: Any) -> Any:
    """`speech: true` has the defaults. Paceline's own files keep such a value as text."""
    return {"true": {}, "false": None}.get(str(value).lower(), value)


Speakers = Annotated[Group | None, BeforeValidator(_switch)]
Groups = Annotated[dict[GroupName, WorkerGroup], Field(min_length=1)]
Adapters = dict[ServedName, Annotated[str, Field(min_length=1)]]

Weights = dict[str, NonNegativeFloat]
Alias = Annotated[
    Weights,
    BeforeValidator(
        lambda to: {to: 1} if isinstance(to, str) else to, json_schema_input_type=str | Weights
    ),
]


class Model(Section):
    model: str = Field(min_length=1)
    """A Hugging Face model, or a folder that every node can read."""
    vllm_args: Flags = Field(default=[])
    """vLLM flags for this model, after the top-level ones."""
    adapters: Adapters = Field(default={})
    """Its LoRA adapters, as at the top level."""
    replicas: PositiveInt | None = None
    """The number of its replicas. The default is the top-level `replicas`, or one."""
    autoscaling: Autoscaling | None = None
    """Scales the model with its load, in place of `replicas`."""
    groups: Groups | None = None
    """Its worker groups. Those with no count of their own take one of the two above."""
    gap_ms: PositiveFloat | None = None
    """Overrides the top-level `gap_ms`, for this model."""
    ttft_ms: PositiveFloat | None = None
    """Overrides the top-level `ttft_ms`, for this model."""
    host_cache: HostCacheSize | None = None
    """Overrides the top-level `host_cache`, for this model."""
    speech: Speakers = None
    """Its speakers, as at the top level."""

    _no_keys = field_validator("vllm_args")(_no_keys)
    _one_count = model_validator(mode="after")(_one_count)


class Config(TargetSettings):
    version: Annotated[Literal[1], BeforeValidator(lambda v: 1 if v == "1" else v)] = 1
    """The version of this format."""
    model: str = Field(default=DEFAULT_MODEL, min_length=1)
    """A Hugging Face model, or a folder that every node can read."""
    vllm_args: Flags = Field(default=[])
    """vLLM's own flags, as a list in which each flag and each value is a separate item."""
    adapters: Adapters = Field(default={})
    """LoRA adapters by name. Each is a folder, or a Hugging Face `owner/name[@revision]`."""
    models: dict[ServedName, Model] = Field(default={}, max_length=64)
    """Several models by their names for clients, in place of `model`, `adapters` and `groups`."""
    aliases: dict[ServedName, Alias] = Field(default={}, max_length=1024)
    """Further names for clients. Each stands for a model or adapter, or for several by weight."""
    device: Literal["auto", "gpu", "cpu"] = "auto"
    """What the workers run on. `auto` takes GPUs if Ray has any."""
    replicas: PositiveInt | None = None
    """The number of replicas. The default is as many as fit on the GPUs, or one on CPU."""
    gateways: PositiveInt | None = None
    """The number of gateways, which serve the HTTP API. Default: follows GPU replicas and cores."""
    host: str = Field(default="127.0.0.1", min_length=1)
    """The address that the gateways listen on, if `port` is set."""
    port: int | None = Field(default=None, ge=1, le=65535)
    """The gateways' port: 8000 under `paceline serve`. If unset, clients use Ray Serve's proxy."""
    chunk_size: PositiveInt | None = None
    """The most prompt tokens prefilled in one step. The default depends on the device's memory."""
    host_cache: HostCacheSize = "auto"
    """Host memory for each replica's idle contexts: `auto` (GPUs only), `off`, or as `200GiB`."""
    speech: Speakers = None
    """Adds speakers, so that Qwen3-Omni can answer aloud: `true`, or a group's first five keys."""
    steady_decode: bool = True
    """Schedules steps that only decode on a fast path, which skips most of vLLM's scheduler."""
    token_major_mrope: bool | None = None
    """Stores multimodal (M-RoPE) positions compactly. Default: on for CPU, off for CUDA."""
    api_keys: list[ApiKey] = Field(default=[])
    """The keys that clients may use. Default: `PACELINE_API_KEY` or `VLLM_API_KEY`, if set."""
    api_keys_file: str | None = Field(default=None, min_length=1)
    """In place of `api_keys`, a YAML file with that list. Gateways read it again every 2 s."""
    cache_scope: CacheScope | None = None
    """One scope for all requests' caches, in place of each key's. For tenants that share all."""
    metrics_key_env: str | None = Field(default=None, min_length=1)
    """A variable on the gateways' nodes with a key that only reads every tenant's `/metrics`."""
    request_log: str | None = Field(default=None, min_length=1)
    """A file on each gateway's node, to which it adds a JSON line for every request."""
    groups: Groups = Field(default={DEFAULT_GROUP: WorkerGroup()})
    """Worker groups by name, one for each GPU type."""
    limits: Limits = Limits()
    """A request that exceeds one of these gets a 4xx error that names the limit."""
    timeouts: Timeouts = Timeouts()
    """How long to wait for actors that are stopping or not answering."""

    @model_validator(mode="before")
    @classmethod
    def _move_keys_out_of_vllm_args(cls, values: Any) -> Any:
        """The gateways check keys themselves, and vLLM would log them with its other flags."""
        if not isinstance(values, Mapping):
            return values
        words, listed = _numbers_as_words(values.get("vllm_args")), values.get("api_keys", [])
        usable = isinstance(words, list) and all(isinstance(word, str) for word in words)
        if not usable or not isinstance(listed, list | tuple):
            return values  # Each field's own check reports this.
        keys, others = vllm_flags.split_api_keys(words)
        if not keys:
            return values
        if not all(map(str.strip, keys)):
            raise ValueError("the key after --api-key in `vllm_args` is empty")
        return {**values, "vllm_args": others, "api_keys": [*listed, *({"key": k} for k in keys)]}

    @model_validator(mode="after")
    def _usable_groups(self) -> Self:
        for model in self.each_model().values():
            for name, group in model.groups.items():
                layout = model.layout(group)
                if model.speech and (layout.ranks > 1 or layout.nodes > 1):
                    raise ValueError(
                        "`speech` needs each replica to be one rank on one node: use "
                        "--tensor-parallel-size in place of --data-parallel-size and --nnodes"
                    )
                counted = group.replicas or group.autoscaling or model.replicas
                if len(model.groups) > 1 and not counted:
                    raise ValueError(
                        f"with several groups, {name} needs `replicas` or `autoscaling`"
                    )
        return self

    @model_validator(mode="after")
    def _usable_models(self) -> Self:
        for key in ("model", "adapters", "groups", "speech") if self.models else ():
            if getattr(self, key) != Config.model_fields[key].default:
                raise ValueError(f"with `models`, `{key}` belongs inside each of them")
        if self.models and vllm_flags.SERVED_MODEL_NAME.value(self.vllm_args):
            raise ValueError("with `models`, each key is a name: leave --served-model-name out")
        models = self.each_model()
        names = [*models, *(name for model in models.values() for name in model.adapters)]
        plain = [worker_deployment(DEFAULT_GROUP, name) for name in models]
        for listed in names, plain:
            if twice := [name for name, count in Counter(listed).items() if count > 1]:
                raise ValueError(f"two models or adapters would have the name {twice[0]}")
        for name, model in models.items():
            if model.adapters and not any(map(vllm_flags.ENABLE_LORA.matches, model.vllm_args)):
                raise ValueError(f"the adapters of {name} need --enable-lora in `vllm_args`")
        return self

    @model_validator(mode="after")
    def _usable_aliases(self) -> Self:
        models = self.each_model()
        names = [*models, *(name for model in models.values() for name in model.adapters)]
        for alias, weights in self.aliases.items():
            if alias in names:
                raise ValueError(f"the alias {alias} has the name of a model or an adapter")
            if unknown := [name for name in weights if name not in names]:
                raise ValueError(
                    f"the alias {alias} names {unknown[0]}, "
                    f"and the models and adapters are {', '.join(names)}"
                )
            if not any(weights.values()):
                raise ValueError(f"the alias {alias} needs a model with a weight above 0")
        return self

    def each_model(self) -> dict[str, "Config"]:
        """By the name that clients use, the configuration of a cluster with that model alone."""
        if not self.models:
            return {vllm_flags.SERVED_MODEL_NAME.value(self.vllm_args) or self.model: self}
        return {name: self._alone(name, model) for name, model in self.models.items()}

    def _alone(self, name: str, model: Model) -> "Config":
        count = {"replicas": model.replicas, "autoscaling": model.autoscaling}
        groups = {
            key: group if group.replicas or group.autoscaling else group.model_copy(update=count)
            for key, group in (model.groups or self.groups).items()
        }
        # A model's own --served-model-name gives it further names.
        own, flag = model.vllm_args, vllm_flags.SERVED_MODEL_NAME
        aliases = [
            w for i, word in enumerate(own) if flag.matches(word) for w in values_at(own, i + 1)
        ]
        return self.model_copy(
            update={
                "models": {},
                "model": model.model,
                "vllm_args": [*self.vllm_args, *own, flag.name, *dict.fromkeys([name, *aliases])],
                "adapters": model.adapters,
                "groups": groups,
                "speech": model.speech,
                "host_cache": model.host_cache or self.host_cache,
                "replicas": self.replicas or 1,
            }
        )

    @model_validator(mode="after")
    def _one_list_of_keys(self) -> Self:
        if self.api_keys and self.api_keys_file:
            raise ValueError("give either `api_keys` or `api_keys_file`")
        first: dict[object, int] = {}
        for number, key in enumerate(self.api_keys, 1):
            if (earlier := first.setdefault(key.source, number)) != number:
                raise ValueError(
                    f"the same key is listed twice, as API keys {earlier} and {number}"
                )
        return self

    @model_validator(mode="after")
    def _caches_can_be_kept_apart(self) -> Self:
        if (len(self.api_keys) > 1 or self.api_keys_file) and not self.cache_scope:
            for model in self.each_model().values():
                for group in model.groups.values():
                    if fault := mixing_fault([*model.vllm_args, *group.vllm_args]):
                        raise ValueError(fault)
        return self

    @model_validator(mode="after")
    def _known_classes(self) -> Self:
        known = self.targets.class_names
        for number, key in enumerate(self.api_keys, 1):
            if unknown := [name for name in key.classes or () if name not in known]:
                raise ValueError(
                    f"API key {number} names the class {unknown[0]}, "
                    f"and the classes are {', '.join(known)}"
                )
        return self

    def layout(self, group: WorkerGroup) -> Layout:
        """Ray must reserve a replica's GPUs before its worker can ask vLLM how many it needs."""
        return Layout.of([*self.vllm_args, *group.vllm_args])


def validate(values: Mapping[str, Any]) -> Config:
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        faults = error.errors()
        settings = {fault["loc"][0] for fault in faults if fault["loc"]}
        lines = [f"{'' if f['loc'] else 'configuration: '}{describe(f)}." for f in faults]
        raise ConfigError(*lines, settings=settings) from None


def refuse_empty_keys(written: Mapping[str, Any]) -> None:
    """Whoever wrote one of these settings meant to have keys, so an empty one opens nothing."""
    for name in ("api_keys", "api_keys_file"):
        if name in written and not written[name]:
            raise ConfigError(f"{name} is empty. Fill it in, or remove it to serve with no keys.")
