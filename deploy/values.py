"""The chart's values: Paceline's own settings, and those that describe Kubernetes objects."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, create_model

from actors.config.settings import ApiKey
from cluster.config import Config, Group, GroupName, Model, ServedName, WorkerGroup

# The API server checks what is inside one of Kubernetes's own objects.
Object = dict[str, Any]
Labels = dict[str, str]
# YAML and `--set` both read 4096 as a number.
Flags = list[str | float]


class _Section(BaseModel):
    """Defaults are in values.yaml, and Helm drops a key that is set to null."""

    model_config = ConfigDict(extra="forbid")


class SecretKey(_Section):
    name: str
    key: str


class Image(_Section):
    repository: str
    tag: str | int
    pullPolicy: Literal["Always", "IfNotPresent", "Never"]
    pullSecrets: list[Object]


class Pod(_Section):
    resources: Object | None = None
    nodeSelector: Labels | None = None
    tolerations: list[Object] | None = None
    affinity: Object | None = None


class WorkerPod(Pod):
    gpuResource: str | None = None
    surgePercent: int | None = Field(default=None, ge=0, le=100)


class Service(_Section):
    type: Literal["ClusterIP", "NodePort", "LoadBalancer"]
    port: int = Field(ge=1, le=65535)
    annotations: Labels


class Switch(_Section):
    enabled: bool


class Ingress(Switch):
    className: str
    host: str
    paths: list[str] = Field(min_length=1)
    tlsSecret: str
    annotations: Labels


class NetworkPolicy(Switch):
    clients: list[Object]
    operator: Object


class GcsFaultTolerance(_Section):
    redisAddress: str
    passwordSecret: SecretKey | None = None


class Monitoring(_Section):
    monitors: bool
    alerts: bool
    labels: Labels
    interval: str = Field(pattern=r"^[0-9]+[sm]$")
    dashboards: bool
    dashboardLabels: Labels


class Kubernetes(_Section):
    image: Image
    hfTokenSecret: SecretKey | None = None
    rayTokenSecret: str
    modelCache: Object
    # These two have defaults, because `--reuse-values` leaves out what an older chart lacked.
    compileCache: Object = {}
    keySecrets: list[str] = []
    env: list[Object]
    podAnnotations: Labels
    head: Pod
    gateway: Pod
    worker: WorkerPod
    podSecurityContext: Object
    securityContext: Object
    service: Service
    ingress: Ingress
    podDisruptionBudget: Switch
    networkPolicy: NetworkPolicy
    gcsFaultTolerance: GcsFaultTolerance
    monitoring: Monitoring
    parent: Object = Field(default={}, alias="global")


def _extend(base: type[BaseModel], settings: type[BaseModel], drop: set[str], **types: Any) -> Any:
    """Adds the fields of `settings` to `base`, except those in `drop`. `types` retypes some."""
    fields: dict[str, Any] = {
        name: (types[name], Field(default=None, description=field.description))
        if name in types
        else (field.annotation, field)
        for name, field in settings.model_fields.items()
        if name not in drop
    }
    return create_model(settings.__name__, __base__=base, **fields)


class _KeySource(_Section):
    secret: SecretKey


def schema() -> dict[str, Any]:
    key = _extend(_KeySource, ApiKey, {"key", "env", "file"})
    # A pod holds one replica, so its selectors and resources take the place of Ray's.
    placement = {"accelerator_type", "resources", "cpus"}
    group = _extend(WorkerPod, WorkerGroup, placement, vllm_args=Flags)
    groups: Any = dict[GroupName, group]  # type: ignore[valid-type]
    speech = _extend(WorkerPod, Group, placement) | bool
    model = _extend(WorkerPod, Model, set(), vllm_args=Flags, groups=groups, speech=speech)
    values = _extend(
        Kubernetes,
        Config,
        {"host", "port", "api_keys_file", "metrics_key_env"},
        # With `auto`, the choice would depend on which pods happened to be up first.
        device=Literal["gpu", "cpu"],
        # The chart makes a pod for each gateway, so it must know their number.
        gateways=PositiveInt,
        vllm_args=Flags,
        api_keys=list[key],  # type: ignore[valid-type]
        groups=groups,
        speech=speech,
        models=dict[ServedName, model],  # type: ignore[valid-type]
    )
    document: dict[str, Any] = values.model_json_schema()
    # Without this, the schema would accept any group, class or model whose name breaks the pattern.
    for section in document, document["$defs"]["Model"]:
        for field in section["properties"].values():
            if "patternProperties" in field:
                field["additionalProperties"] = False
    return document
