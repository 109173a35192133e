"""What one HTTP request's handlers share: who sent it, and whether it was admitted or failed."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal

from actors.gateway.errors import ApiError
from actors.gateway.memory import MemoryAccount
from scheduler.gateway.streams import Siblings
from scheduler.messages import Quota
from scheduler.targets import DEFAULT_CLASS, Pace

# From best to worst. A request has the worst outcome of its streams.
Outcome = Literal["good", "done", "uneven", "late", "cancelled", "refused", "failed"]


@dataclass(slots=True)
class StreamAccount:
    """What one stream has used, and how it fared."""

    pace: Pace
    prompt_tokens: int
    """0 if another choice of the same prompt has counted them."""
    cached_tokens: int = 0
    output_tokens: int = 0
    prefill_began_ms: float | None = None
    worker: str | None = None
    failovers: int = 0
    outcome: Outcome | None = None


@dataclass
class Caller:
    tenant: str = ""
    best_priority: int | None = None
    """The most urgent priority that the caller's key may ask for. Lower numbers are more urgent."""
    classes: list[str] | None = None
    """The service classes that the key may use, or None for any."""
    weight: float = 1.0
    quota: Quota | None = None
    cache_scope: str = ""
    """Whose caches its requests use. Empty where all callers share them."""
    cache_salt: str | None = None
    """The client's own, which narrows that scope."""
    quota_left: int | None = None
    service_class: str = DEFAULT_CLASS
    best_effort: bool = False
    siblings: Siblings = field(default_factory=Siblings, compare=False)
    streams: list[StreamAccount] = field(default_factory=list)
    prompt_ids: set[str] = field(default_factory=set)
    model: str | None = None
    """The adapter that it asked for, if it asked for one."""
    memory: MemoryAccount | None = None
    media_bytes: int = 0
    """What is charged to `memory` for decoded media, until they have been preprocessed."""
    admitted: bool = False
    """Whether one of the request's streams has been sent to a worker."""
    error: ApiError | None = None
    """Why the request was refused or has failed."""


# `HttpApp` sets this for each request. It reaches the engine client through vLLM's own handlers,
# which have no parameter for it.
CALLER: ContextVar[Caller] = ContextVar("caller")
