"""The names of the Serve deployments that run worker groups, and speakers."""

import re

from actors.config.settings import DEFAULT_GROUP

# No group can have these names.
SPEAKERS, GATEWAYS = "Speaker", "Gateway"


def worker_deployment(group: str, model: str | None = None) -> str:
    """`model` is a key of `models`. Serve puts a deployment's name in the names of files."""
    parts = [] if model is None else [_plain(model)]
    parts += [] if group == DEFAULT_GROUP else [group]
    return f"Worker-{'.'.join(parts)}" if parts else "Worker"


def speaker_deployment(model: str | None = None) -> str:
    return SPEAKERS if model is None else f"{SPEAKERS}-{_plain(model)}"


def is_group_of(group: str, model: str) -> bool:
    """For a name that `group_of` has given."""
    return group.partition(".")[0] == _plain(model)


def _plain(model: str) -> str:
    return re.sub(r"[^A-Za-z0-9-]", "_", model)


def group_of(deployment: str) -> str | None:
    """The worker group that a Serve deployment runs, or None if it runs another kind of actor."""
    kind, _, group = deployment.partition("-")
    return (group or DEFAULT_GROUP) if kind == "Worker" else None
