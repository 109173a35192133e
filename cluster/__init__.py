"""What an operator touches: the configuration, the Serve application and the command line."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.serve import Application

__all__ = ["build_app"]


def build_app(args: Mapping[str, Any]) -> "Application":
    """The Ray Serve application. `args` holds the keys of docs/configuration.md."""
    # Imported here, so that the command line starts without importing Ray.
    from cluster.application import application
    from cluster.config import refuse_empty_keys, validate

    refuse_empty_keys(args)
    return application(validate(args))
