"""The cluster to plan for: one model of `--config`, with the command line's options over it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from actors.config.vllm_flags import SERVED_MODEL_NAME, values_at
from cluster.config import Config, validate
from cluster.config_file import read_config
from cluster.planning import checkpoint
from cluster.planning.flags import flag_name, parse_flags

# Settings that the planner applies, and those that change nothing that it reports. It names any
# other that a configuration sets, so a new setting is named until it is added here.
APPLIED = {"model", "models", "vllm_args", "replicas", "groups", "chunk_size"}
APPLIED |= {"gap_ms", "ttft_ms", "classes", "host_cache"}
NO_EFFECT = {"version", "host", "port", "gateways", "request_log", "timeouts"}
NO_EFFECT |= {"steady_decode", "token_major_mrope", "aliases"}
QUEUE_LIMITS = "open_requests", "queued_requests", "queued_tokens", "tenants", "wait_s"
KEYS_EFFECT = " (tenants' weights, quotas, classes and separate caches)"


@dataclass(frozen=True)
class Deployment:
    config: Config
    """A configuration of this model alone, with the targets that hold for it."""
    model: str | None
    """None if nothing names a model, so that the fleet is made of profiles."""
    model_is_option: bool
    """The command line names the model, in place of any in the file."""
    options: Mapping[str, object]
    """The `EngineFlags` that the command line sets."""
    other_models: frozenset[str]
    """The names by which requests ask for the file's other models."""
    notes: list[str]
    """Each setting of the file that an option replaces."""
    host_cache: str | None = None
    """The command line's, which replaces those of the model and its groups."""

    @property
    def not_modelled(self) -> Iterator[str]:
        config, default = self.config, Config()
        for name in Config.model_fields:
            if name in APPLIED | NO_EFFECT or getattr(config, name) == getattr(default, name):
                continue
            if name == "limits":
                ours, usual = dict(config.limits), dict(default.limits)
                yield from (f"limits.{key}" for key in QUEUE_LIMITS if ours[key] != usual[key])
            elif name == "device":
                yield from ["device: cpu"] if config.device == "cpu" else []
            else:
                yield name + (KEYS_EFFECT if name.startswith("api_keys") else "")

    def estimated_model(self, notes: list[str]) -> str:
        """The model's name for the estimator. A file's may be known only by its twin."""
        assert self.model is not None
        try:
            checkpoint.model_named(self.model)
        except checkpoint.EstimatorError:
            if self.model_is_option or not (twin := checkpoint.twin_of(self.model)):
                raise
            notes.append(f"The estimator does not know {self.model}, so {twin} stands for it.")
            return twin
        return self.model


def read_deployment(
    path: Path | None,
    model: str | None,
    targets: Mapping[str, float | None],
    flags: Mapping[str, object],
    host_cache: str | None = None,
) -> Deployment:
    """The arguments after `path` are the command line's. None stands for an option not given."""
    values = read_config(path) if path else {}
    whole, notes = validate(values), []
    config, others = whole, {}
    stated = {name: getattr(whole, name) for name in targets if name in values}
    named = whole.model if "model" in values else None
    if whole.models:
        others = whole.each_model()
        chosen = _chosen(whole, model)
        config, own = others.pop(chosen), whole.models[chosen]
        stated |= {name: ms for name in targets if (ms := getattr(own, name))}
        named, model = own.model, None
    elif model and model in whole.each_model() and named:
        model = None
    if model and named and model.lower() != named.lower():
        notes.append(f"--model {model} replaces the config's {named}, and takes its flags.")
    if path and not (model or named):
        notes.append("The config names no model. Give --model to plan for yours.")
    for name, ms in targets.items():
        if ms is not None and stated.get(name) not in (None, ms):
            notes.append(f"{flag_name(name)} {ms:g} replaces the config's {stated[name]:g}.")
        stated |= {} if ms is None else {name: ms}
    words = [
        flag_name(name) if value is True else f"{flag_name(name)}={value}"
        for name, value in flags.items()
        if value is not None and value is not False
    ]
    return Deployment(
        config=config.model_copy(update=stated),
        model=named if model is None else model,
        model_is_option=model is not None,
        options=parse_flags(words)[0],
        other_models=frozenset(name for other in others.values() for name in _names(other)),
        notes=notes,
        host_cache=host_cache and validate({"host_cache": host_cache}).host_cache,
    )


def _chosen(config: Config, asked: str | None) -> str:
    """The key in `models` that --model means: itself, or the only one with those weights."""
    if asked is not None and asked in config.models:
        return asked
    keys = [
        key
        for key, own in config.models.items()
        if asked is None or asked.lower() == own.model.lower()
    ]
    if len(keys) != 1:
        raise ValueError(
            "Each model has replicas of its own, so they are planned one at a time. "
            f"Give --model one of the config's: {', '.join(config.models)}."
        )
    return keys[0]


def _names(config: Config) -> Iterator[str]:
    yield from config.adapters
    for index, word in enumerate(config.vllm_args):
        if SERVED_MODEL_NAME.matches(word):
            yield from values_at(config.vllm_args, index + 1)
