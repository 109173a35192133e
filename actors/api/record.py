"""The record of a request that has ended, for the request log and for traces."""

from collections.abc import Callable, Mapping
from datetime import datetime

import msgspec

from actors.api.caller import Outcome


class Record(msgspec.Struct, kw_only=True, rename={"service_class": "class"}):
    """A line of the request log, as in docs/operations.md. It holds no prompt or answer."""

    version: int = 1
    timestamp: datetime
    id: str | None
    model: str
    tenant: str
    service_class: str
    replica: str | None
    streams: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    session: str | None = None
    shared_tokens: int = 0
    system_prompt: str | None = None
    system_tokens: int = 0
    queue_ms: float
    first_token_ms: float | None
    worst_gap_ms: float | None
    total_ms: float
    audio_tokens: int = 0
    first_audio_ms: float | None = None
    underruns: int = 0
    failovers: int
    status: int | None
    outcome: Outcome
    reason: str | None = None
    request_id: str | None = None
    route: str | None = None
    key: str | None = None


Sink = Callable[[Record, Mapping[str, str]], None]
"""Takes a record and its request's headers. It must not block."""
