"""Turns a configuration into Serve deployments."""

import hashlib
import math
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import msgspec
import ray
from ray import serve
from ray.serve.config import GangPlacementStrategy, GangSchedulingConfig

from actors import autoscaling
from actors.admission.actor import AdmissionActor
from actors.admission.serve_view import needs_of
from actors.common import ray_compat
from actors.common.live import LiveModel, LiveSettings
from actors.common.messages import ModelTerms
from actors.config import host_cache, settings, vllm_flags
from actors.config.deployments import GATEWAYS, speaker_deployment, worker_deployment
from actors.config.layout import Layout
from actors.engine.fingerprint import contents_of
from actors.gateway.actor import GatewayActor
from actors.speaker.actor import SpeakerActor
from actors.worker.actor import WorkerActor
from cluster.config import Config, ConfigError, Group, WorkerGroup
from cluster.identity import pinned
from scheduler.admission.room import places
from scheduler.gateway.sizing import gateways_for
from scheduler.targets import Targets

# Serve kills a stopping actor this long after its drain time, so that it can hand its streams over.
SHUTDOWN_MARGIN_S = 10
# An actor is tied to a node by taking a sliver of a resource that only that node has.
SLIVER = 0.001
# Serve also gives up after RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT failed starts for each replica.
# With this limit out of the way, that variable alone decides.
MOST_FAILED_STARTS = 10**9
HEAD_NODE = {ray_compat.HEAD_NODE_RESOURCE: SLIVER}
# Python's usual allocator keeps a whole megabyte while one object in it lives, and so gives back
# little after a flood of requests. The C library's can be made to give back every free page.
GATEWAY_ENVIRONMENT = {"PYTHONMALLOC": "malloc"}


def application(
    config: Config, gateway_node: str | None = None, variables: dict[str, str] | None = None
) -> serve.Application:
    """Gateways with a port of their own run on the head, or on the node at `gateway_node`.

    `variables` are added to every actor's environment.
    """
    environment = ray_compat.REPLICA_ENVIRONMENT | (variables or {})
    timeouts, queue_limits = config.timeouts, config.limits.for_queue()
    admission = serve.deployment(
        AdmissionActor,
        name="Admission",
        user_config=config.model_dump(include=set(settings.TargetSettings.model_fields)),
        max_ongoing_requests=1000,
        # On any other node, admission would keep Ray's autoscaler from removing that node.
        **_options(config, environment, timeouts.drain_s, resources=HEAD_NODE),
    )
    admission = _versioned(admission, queue_limits, timeouts.link_s).bind(
        queue_limits, timeouts, config.targets.classes
    )
    models = {name: pinned(model) for name, model in config.each_model().items()}
    replicas = [(model, group) for model in models.values() for group in model.groups.values()]
    served, workers = [], {}
    for name, model in models.items():
        terms = ModelTerms(name, labelled=bool(config.models))
        # The models' CPU replicas share their nodes.
        others = sum(
            _most_replicas(m, g) * m.layout(g).nodes for m, g in replicas if m is not model
        )
        workers[name] = [
            _worker(model, terms, key, others, environment, admission) for key in model.groups
        ]
        if model.speech:
            workers[name].append(_speaker(model, terms, len(replicas), environment, admission))
        served.append(_for_gateways(model, terms))

    node = HEAD_NODE if config.port else {}
    if gateway_node:
        node = {ray_compat.node_resource(gateway_node): SLIVER}
    gateway = settings.GatewaySettings(
        *(served, config.host, config.port, config.api_keys),
        *(config.limits, config.targets, config.request_log, config.api_keys_file),
        *(config.cache_scope, config.metrics_key_env, _live(config, models)),
    )
    deployment = serve.deployment(
        serve.ingress()(GatewayActor),
        name=GATEWAYS,
        num_replicas=config.gateways or _default_gateways(replicas, node),
        user_config=msgspec.to_builtins(gateway.live),
        # The gateway enforces its own limit. Serve's would hide waiting requests from admission.
        max_ongoing_requests=2 * config.limits.open_requests,
        max_surge_percent=100,
        **_options(
            config,
            GATEWAY_ENVIRONMENT | environment,
            timeouts.notice_s + timeouts.gateway_drain_s,
            resources=node,
        ),
    )
    secrets = [key.key and key.key.get_secret_value() for key in config.api_keys]
    # Admission tells gateways and workers of new targets, so those restart nobody.
    parts = (
        replace(
            gateway, targets=Targets(), live=LiveSettings(), limits=config.limits.for_gateways()
        ),
        *(secrets, timeouts.model_dump(exclude={"drain_s", "stall_s"})),
        [contents_of(model.model) for model in models.values()],
    )
    return _versioned(deployment, *parts).bind(gateway, timeouts, admission, workers)


def _live(config: Config, models: dict[str, Config]) -> LiveSettings:
    def live(name: str, model: Config) -> LiveModel:
        own, scales = config.models.get(name), {n: g.autoscaling for n, g in model.groups.items()}
        may_sleep = [group for group, scale in scales.items() if scale and not scale.min_replicas]
        targets = (own.gap_ms, own.ttft_ms) if own else (None, None)
        return LiveModel(model.adapters, *targets, may_sleep)

    each = {name: live(name, model) for name, model in models.items()}
    return LiveSettings(each, config.aliases, config.targets.classes)


def _for_gateways(model: Config, terms: ModelTerms) -> settings.ModelSettings:
    groups = [
        settings.GroupSettings(
            name,
            vllm_flags.MAX_MODEL_LEN.value([*model.vllm_args, *group.vllm_args]),
        )
        for name, group in model.groups.items()
    ]
    flags = [group.vllm_args for group in model.groups.values()]
    # A group's other flags are left out, so that changing one restarts no gateway.
    lora_groups = flags if any(w.startswith("--") and "lora" in w for f in flags for w in f) else []
    return settings.ModelSettings(
        terms, model.model, model.vllm_args, groups, lora_groups, bool(model.speech)
    )


def _versioned(deployment: serve.Deployment, *parts: object) -> Any:
    """Its replicas are replaced when one of `parts` changes, or Paceline's own version."""
    digest = hashlib.sha256(repr((version("paceline"), parts)).encode()).hexdigest()
    return ray_compat.with_version(deployment, digest)


def _options(
    config: Config, environment: dict[str, str], drain_s: float, **actor_options: Any
) -> dict[str, Any]:
    runtime_env = {"env_vars": environment}
    return {
        "ray_actor_options": {"num_cpus": 0, "runtime_env": runtime_env} | actor_options,
        "max_constructor_retry_count": MOST_FAILED_STARTS,
        "health_check_period_s": 1,
        "health_check_timeout_s": max(config.timeouts.link_s, 30),
        "graceful_shutdown_wait_loop_s": 0.1,
        "graceful_shutdown_timeout_s": drain_s + SHUTDOWN_MARGIN_S,
        "logging_config": {"enable_access_log": False},
    }


def _worker(
    config: Config,
    terms: ModelTerms,
    name: str,
    other_workers: int,
    environment: dict[str, str],
    admission: serve.Application,
) -> serve.Application:
    group = config.groups[name]
    on_gpu = _on_gpu(config, group)
    layout = config.layout(group)
    if not on_gpu and layout.devices > 1 and config.device != "cpu":
        raise ConfigError(
            f"A replica of {layout.devices} devices needs GPUs, and there are none. "
            "To run its ranks on the CPU, set `device: cpu`."
        )
    replicas = _most_replicas(config, group)

    engine = settings.EngineSettings(
        model=config.model,
        vllm_args=[*config.vllm_args, *group.vllm_args],
        targets=config.targets,
        gpus=layout.node_devices if on_gpu else 0,
        node_share=_node_share(group, replicas * layout.nodes + other_workers + _speakers(config)),
        chunk_size=group.chunk_size or config.chunk_size,
        steady_decode=config.steady_decode,
        token_major_mrope=config.token_major_mrope,
        host_cache_bytes=host_cache.bytes_of(group.host_cache or config.host_cache),
        speech=bool(config.speech),
    )
    deployment = serve.deployment(
        WorkerActor,
        name=worker_deployment(name, terms.name if terms.labelled else None),
        **_placed(config, group, replicas, engine.gpus, environment, layout),
    )
    # A running engine keeps its share of the node when another model comes or goes.
    parts = replace(engine, targets=Targets(), node_share=0), *_worker_parts(config, terms)
    return _versioned(deployment, *parts).bind(name, engine, config.timeouts, admission, terms)


def _speaker(
    config: Config,
    terms: ModelTerms,
    worker_groups: int,
    environment: dict[str, str],
    admission: serve.Application,
) -> serve.Application:
    assert config.speech is not None
    replicas, gpus = _speakers(config), int(_on_gpu(config, config.speech))
    share = _node_share(config.speech, replicas + worker_groups)
    speaker = settings.SpeakerSettings(config.model, config.vllm_args, gpus, share)
    deployment = serve.deployment(
        SpeakerActor,
        name=speaker_deployment(terms.name if terms.labelled else None),
        **_placed(config, config.speech, replicas, gpus, environment),
    )
    parts = replace(speaker, node_share=0), *_worker_parts(config, terms)
    return _versioned(deployment, *parts).bind(speaker, config.timeouts, admission, terms.name)


def _worker_parts(config: Config, terms: ModelTerms) -> tuple[object, ...]:
    timeouts = config.timeouts.model_dump(include={"drain_s", "stall_s", "link_s"})
    return timeouts, terms.name, contents_of(config.model)


def _placed(
    config: Config,
    group: Group,
    replicas: int,
    gpus: int,
    environment: dict[str, str],
    layout: Layout = Layout(),  # noqa: B008
) -> dict[str, Any]:
    """A deployment's options for how many workers it has, and what each reserves."""
    scale: dict[str, Any] = {"num_replicas": replicas * layout.nodes}
    if bounds := group.autoscaling:
        each = layout.nodes * layout.copies
        counts = {
            "min_replicas": bounds.min_replicas * each,
            "max_replicas": replicas * layout.nodes,
        }
        if not bounds.min_replicas:
            # It starts with a replica even if it may have none, so that a fault shows at once.
            counts["initial_replicas"] = layout.nodes
        scale = {"autoscaling_config": bounds.model_dump() | counts | autoscaling.POLICY}
    if layout.nodes > 1:
        scale["gang_scheduling_config"] = GangSchedulingConfig(
            gang_size=layout.nodes, gang_placement_strategy=GangPlacementStrategy.SPREAD
        )
    placement: dict[str, Any] = {
        # Each member of a gang must reserve something.
        "num_cpus": group.cpus or SLIVER * (layout.nodes > 1),
        "num_gpus": gpus,
        "resources": group.resources,
    }
    if group.accelerator_type is not None:
        placement["accelerator_type"] = group.accelerator_type
    # With room for one more replica, an update stops no old one until a new one runs.
    free = ray_compat.free_resources() if ray.is_initialized() else []
    scale["max_surge_percent"] = 100 if places(needs_of(placement), free) >= layout.nodes else 0
    # The last replica of a model's old weights outlasts the old gateways.
    timeouts = config.timeouts
    drain_s = timeouts.notice_s + timeouts.gateway_drain_s + timeouts.drain_s
    return scale | _options(config, environment, drain_s, **placement)


def _speakers(config: Config) -> int:
    """The most that it may have."""
    if (group := config.speech) is None:
        return 0
    return group.autoscaling.max_replicas if group.autoscaling else group.replicas or 1


def _default_gateways(
    groups: list[tuple[Config, WorkerGroup]], node_resources: dict[str, float]
) -> int:
    cores = [node.get("CPU", 0) for node in _nodes() if node.keys() >= node_resources.keys()]
    ranks = [_most_replicas(m, g) * m.layout(g).ranks for m, g in groups if _on_gpu(m, g)]
    return gateways_for(sum(ranks), sum(cores))


def _on_gpu(config: Config, group: Group) -> bool:
    if config.device == "auto":
        return bool(_cluster_gpus() or group.accelerator_type)
    return config.device == "gpu"


def _most_replicas(config: Config, group: WorkerGroup) -> int:
    layout = config.layout(group)
    if group.autoscaling is not None:
        return group.autoscaling.max_replicas * layout.copies
    if (stated := group.replicas or config.replicas) or layout.copies > 1:
        return (stated or 1) * layout.copies
    gpus = max(_cluster_gpus() - _speakers(config), 0)
    return max(gpus // layout.devices, 1) if _on_gpu(config, group) else 1


def _cluster_gpus() -> int:
    return int(sum(node.get("GPU", 0) for node in _nodes()))


def _nodes() -> list[dict[str, float]]:
    """Each live node's resources. `serve build` has no cluster to ask."""
    return [n["Resources"] for n in ray.nodes() if n["Alive"]] if ray.is_initialized() else []


def _node_share(group: Group, replicas: int) -> float:
    """The fraction of a node's cores and memory that one replica of this group may use."""
    nodes = [node for node in _nodes() if node.keys() >= group.resources.keys()]
    if group.cpus is not None:
        return min(group.cpus / (max([n.get("CPU", 0) for n in nodes], default=0) or group.cpus), 1)
    return 1 / math.ceil(replicas / max(len(nodes), 1))
