"""The bounds on what admission holds."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Limits:
    queued_requests: int = 100_000
    queued_tokens: int = 200_000_000
    tenants: int = 10_000
    """With requests in the queue at one time."""
    wait_ms: float | None = None
    """The longest stay in the queue. None suits it to the devices, and to their absence."""
    prefix_keys: int = 100_000
    """Per replica."""
