"""Builds the replicas to simulate, from `--fleet` and a deployment's groups and flags."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from actors.config.host_cache import bytes_of
from cluster.config import WorkerGroup
from cluster.planning import estimator
from cluster.planning.checkpoint import Checkpoint, EstimatorError
from cluster.planning.deployment import Deployment
from cluster.planning.flags import FIT_CONTEXT, EngineFlags, flag_name, parse_flags
from cluster.planning.profiles import BUILT_IN, fleet_groups, is_profile_file, load_profile
from scheduler.simulation.workload import Profile
from scheduler.worker.sizing import GB, LOAD_BYTES_PER_MS

DEFAULT_REPLICAS, DEFAULT_GPU = 8, "h100"
ASSUMED_HOST_BYTES = 125 * GB
# A profile does not say what joins its replicas. This is 400 Gb/s, as in the estimator's nodes.
ASSUMED_LINK_BYTES_PER_MS = 50e6
# A profile brings its own step times and cache, so only these flags can apply to it.
PROFILE_FLAGS = "max_model_len", "enable_prefix_caching"


class Device(NamedTuple):
    """What each replica of one name in the fleet is."""

    profile: Profile
    model: str
    flags: EngineFlags
    gpus: int | None = None
    """None for a profile, which does not say."""


@dataclass
class Fleet:
    replicas: list[Profile] = field(default_factory=list)
    devices: dict[str, Device] = field(default_factory=dict)
    """By name."""
    notes: list[str] = field(default_factory=list)
    not_modelled: list[str] = field(default_factory=list)
    """The flags, settings and parts of the model that could change the answer."""

    @property
    def model(self) -> str:
        return " and ".join(dict.fromkeys(device.model for device in self.devices.values()))

    @property
    def tensor_parallel_size(self) -> int | None:
        """None if the replicas differ in it, or are profiles."""
        sizes = {d.gpus and d.flags.tensor_parallel_size for d in self.devices.values()}
        return sizes.pop() if len(sizes) == 1 else None

    @property
    def context_tokens(self) -> int | None:
        """The longest request that some replica takes, or None if a profile does not say."""
        lengths = [device.profile.max_model_len or 0 for device in self.devices.values()]
        return max(lengths) if all(lengths) else None

    @property
    def caches_prefixes(self) -> bool:
        return any(device.flags.enable_prefix_caching for device in self.devices.values())

    def gpus(self, replicas: Sequence[Profile]) -> int | None:
        """None if a profile is among the replicas."""
        counts = [self.devices[replica.name].gpus or 0 for replica in replicas]
        return sum(counts) if all(counts) else None


def build_fleet(
    deployment: Deployment, text: str | None, partial: bool, for_sessions: bool = False
) -> Fleet:
    """`text` is --fleet. A `partial` fleet goes on without the GPUs that cannot run the model."""
    fleet = Fleet(notes=[*deployment.notes], not_modelled=[*deployment.not_modelled])
    failures = []
    for count, name in _counts(deployment, text, fleet):
        name, gpu, group = _resolve(deployment, name, fleet.notes)
        try:
            device = _device(deployment, name, gpu, group, fleet)
        except EstimatorError as error:
            failures.append(str(error))
            continue
        size = deployment.host_cache or group.host_cache or deployment.config.host_cache
        device = _with_host_cache(device, bytes_of(size), for_sessions, fleet)
        fleet.devices[device.profile.name] = device
        fleet.replicas += (
            [device.profile] * count * (device.flags.layout.copies if device.gpus else 1)
        )

    devices = fleet.devices.values()
    if len({device.profile.max_model_len for device in devices}) > 1:
        fleet.not_modelled.append("each replica's own --max-model-len (all get the longest)")
    if len({device.flags.enable_prefix_caching for device in devices}) > 1:
        fleet.not_modelled.append("--no-enable-prefix-caching on only some replicas")
    fleet.not_modelled = list(dict.fromkeys(fleet.not_modelled))
    if failures and not (partial and devices):
        missed = [f"Not modelled: {', '.join(fleet.not_modelled)}."] if fleet.not_modelled else []
        raise EstimatorError("\n".join(dict.fromkeys([*failures, *fleet.notes, *missed])))
    fleet.notes = list(dict.fromkeys([*fleet.notes, *failures]))
    return fleet


def _with_host_cache(device: Device, size: int | None, for_sessions: bool, fleet: Fleet) -> Device:
    """`auto` depends on the node. A profile has what its replica had, and sessions need a guess."""
    profile = device.profile
    gpus, size = (device.gpus or profile.ranks) // profile.ranks, size and size // profile.ranks
    if size is None and for_sessions and profile.token_bytes and not profile.host_tokens:
        size = ASSUMED_HOST_BYTES * gpus
        fleet.notes.append(
            f"The host cache is taken to be {ASSUMED_HOST_BYTES // GB} GB a GPU, as on a node of "
            "2 TB with eight. --host-cache sets it."
        )
    if size and not profile.token_bytes:
        raise ValueError(
            f"The profile {profile.name} does not say what a token takes in a host cache. Export "
            "it from a replica that has one, or give --model."
        )
    token_bytes = profile.token_bytes or 0
    tokens = profile.host_tokens if size is None else int(size and size / token_bytes)
    load_token_ms = token_bytes / (LOAD_BYTES_PER_MS * gpus)
    tokens *= device.flags.enable_prefix_caching
    return device._replace(
        profile=replace(profile, host_tokens=tokens, load_token_ms=load_token_ms)
    )


def _counts(deployment: Deployment, text: str | None, fleet: Fleet) -> list[tuple[int, str]]:
    """The replicas of each name: those of --fleet, or else those of the config's groups."""
    config, groups = deployment.config, []
    is_stated = is_assumed = False
    for name, group in config.groups.items():
        scaled = group.autoscaling
        count = scaled.max_replicas if scaled else group.replicas or config.replicas
        gpu = _gpu_of(name, group)
        is_stated |= bool(count or gpu)
        is_assumed |= not (count and gpu)
        label = name if len(config.groups) > 1 else gpu or DEFAULT_GPU
        groups.append(f"{count or DEFAULT_REPLICAS}x{label}")
        if scaled and text is None:
            fleet.not_modelled.append("autoscaling (max_replicas run throughout)")
    stated = ",".join(groups)
    if text is None and is_assumed:
        fleet.notes.append(
            f"The fleet is taken to be {stated}. --fleet sets it, "
            "as do `replicas` and `accelerator_type` in --config."
        )
    elif text is not None and is_stated and text.lower() != stated:
        fleet.notes.append(f"--fleet {text} replaces the config's replicas and GPUs.")
    return fleet_groups(stated if text is None else text)


def _gpu_of(name: str, group: WorkerGroup) -> str | None:
    """The group's `accelerator_type` as a fleet spells it, or its own name if that is a GPU's."""
    if group.accelerator_type:
        return group.accelerator_type.lower().removesuffix("-80g").replace("-40g", "-40")
    return name if name in estimator.GPUS else None


def _resolve(deployment: Deployment, name: str, notes: list[str]) -> tuple[str, str, WorkerGroup]:
    """A name in the fleet as the output spells it, its GPU or profile, and its group."""
    groups = deployment.config.groups
    if name in groups and not is_profile_file(name):
        return name, _gpu_of(name, groups[name]) or DEFAULT_GPU, groups[name]
    if deployment.model is not None and not is_profile_file(name):
        name = estimator.gpu_named(name)
    same_gpu = {key: group for key, group in groups.items() if _gpu_of(key, group) == name.lower()}
    first, *others = (same_gpu or groups).values()
    if all((g.vllm_args, g.chunk_size) == (first.vllm_args, first.chunk_size) for g in others):
        return name, name, first
    if same_gpu or not any(_gpu_of(*each) for each in groups.items()):
        raise ValueError(
            f"The groups {' and '.join(same_gpu or groups)} have different flags, and each could "
            f"be the {name} in --fleet. Give --fleet the groups' names, or leave it out."
        )
    notes.append(f"No group of the config runs on {name}, so it gets no group's own flags.")
    return name, name, WorkerGroup()


def _device(
    deployment: Deployment, name: str, gpu: str, group: WorkerGroup, fleet: Fleet
) -> Device:
    config, options = deployment.config, deployment.options
    words = [*config.vllm_args, *group.vllm_args]
    stated, others = parse_flags(words)
    fleet.not_modelled += others
    fleet.notes += [
        f"{flag_name(key)} {value} replaces the config's {stated[key]}."
        for key, value in options.items()
        if stated.get(key, value) != value
    ]
    flags = EngineFlags(**{**stated, **options})  # type: ignore[arg-type]
    chunk_size = group.chunk_size or config.chunk_size
    if deployment.model is None or is_profile_file(gpu):
        if unusable := [key for key in options if key not in PROFILE_FLAGS]:
            raise ValueError(f"{flag_name(unusable[0])} needs --model, and GPUs in --fleet.")
        own = [flag_name(key) for key in stated if key not in PROFILE_FLAGS]
        own += ["chunk_size"] if chunk_size else []
        fleet.not_modelled += [f"{setting} (the profile {gpu} has its own)" for setting in own]
        if deployment.model is not None:
            fleet.notes.append(f"The profile {gpu} stands for {deployment.model}.")
        return _from_profile(name if name in config.groups else None, gpu, flags)

    model = deployment.estimated_model(fleet.notes)
    checkpoint = Checkpoint(model)
    asks_for_ranks = "data_parallel_size" in options and checkpoint.has_experts
    if asks_for_ranks and "enable_expert_parallel" not in {**stated, **options}:
        flags = replace(flags, enable_expert_parallel=True)
        fleet.notes.append("The ranks share their experts, as with --enable-expert-parallel.")
    fleet.not_modelled += checkpoint.not_modelled(flags)
    profile = estimator.estimated_profile(checkpoint.name, gpu, flags, chunk_size)
    if (flags.max_model_len or 0) > checkpoint.context_tokens:
        fleet.notes.append(
            f"--max-model-len is above the model's own {checkpoint.context_tokens:,} tokens, "
            "which vLLM refuses unless the context is extended, as with YaRN."
        )
    title = checkpoint.name if checkpoint.name.lower() == model.lower() else model
    return Device(replace(profile, name=name), title, flags, flags.layout.devices)


def _from_profile(name: str | None, source: str, flags: EngineFlags) -> Device:
    profile = load_profile(source)
    model = "a generic 8B model" if profile.name in BUILT_IN else f"the model behind {source}"
    context = flags.max_model_len or profile.max_model_len
    if context == FIT_CONTEXT:
        context = profile.max_model_len or profile.kv_tokens
    transfer_token_ms = (profile.token_bytes or 0) / ASSUMED_LINK_BYTES_PER_MS
    profile = replace(profile, max_model_len=context, transfer_token_ms=transfer_token_ms)
    return Device(replace(profile, name=name or profile.name), model, flags)
