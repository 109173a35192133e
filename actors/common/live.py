"""The settings that change while a cluster runs. Serve brings them as `Gateway`'s `user_config`.

Gateways pass on what concerns admission, whose own `user_config` is the operator's to replace.
"""

import msgspec

from scheduler.targets import ServiceClass


class LiveModel(msgspec.Struct, frozen=True):
    adapters: dict[str, str] = {}
    gap_ms: float | None = None
    """None leaves it to the cluster's target, as it does for `ttft_ms`."""
    ttft_ms: float | None = None
    may_sleep: list[str] = []
    """Its groups that may scale to zero."""


class LiveSettings(msgspec.Struct, frozen=True):
    models: dict[str, LiveModel] = {}
    aliases: dict[str, dict[str, float]] = {}
    """For each, the weight of each name that it stands for."""
    classes: dict[str, ServiceClass] = {}
