"""Reads the context lengths of a model's groups, of which its gateway must take the longest."""

from vllm.utils.argparse_utils import human_readable_int_or_auto

from actors.config.settings import ModelSettings
from actors.config.vllm_flags import MAX_MODEL_LEN
from scheduler.gateway.groups import Group


def groups_of(model: ModelSettings) -> list[Group]:
    return [Group(g.name, _length(g.max_model_len)) for g in model.groups]


def gateway_flags(model: ModelSettings) -> list[str]:
    """The model's flags, with the length of its longest group. `auto` is the model's own."""
    if any(group.max_model_len is None for group in model.groups):
        return model.vllm_args
    lengths = [group.max_model_len or 0 for group in groups_of(model)]
    return [*model.vllm_args, MAX_MODEL_LEN.name, str(max(lengths)) if all(lengths) else "auto"]


def _length(typed: str | None) -> int | None:
    length: int = human_readable_int_or_auto(typed or "auto")
    return length if length > 0 else None
