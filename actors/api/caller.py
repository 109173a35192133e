"""What one HTTP request's handlers share: who sent it, and whether it was admitted or failed."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal

from actors.api.audio import Audio
from actors.api.errors import ApiError
from actors.api.memory import MemoryAccount
from scheduler.gateway.streams import Siblings
from scheduler.messages import NO_SESSION, Quota, SessionHint
from scheduler.targets import DEFAULT_CLASS, Pace

# From best to worst. A request has the worst outcome of its streams.
Outcome = Literal["good", "done", "uneven", "late", "cancelled", "refused", "failed"]


@dataclass(slots=True)
class StreamAccount:
    """What one stream has used, and how it fared."""

    pace: Pace
    prompt_tokens: int
    """0 if another choice or beam of the same prompt has counted them."""
    cached_tokens: int = 0
    output_tokens: int = 0
    prefill_began_ms: float | None = None
    worker: str | None = None
    failovers: int = 0
    outcome: Outcome | None = None
    hint: SessionHint = NO_SESSION
    system_prompt: int = 0
    """The prefix key at the end of the hint's `system_tokens`."""


@dataclass(slots=True)
class Prompts:
    """The prompts that vLLM's handler has named, in the process that runs it."""

    tokens: int = 0
    searches: dict[int, object] = field(default_factory=dict)
    """The parameters of its beam searches, by `id`."""
    beams: set[str] = field(default_factory=set)
    """Engine requests that only carry one of those searches on, until they are added."""


@dataclass(slots=True)
class Bill:
    """What a request has taken from its key's quota, and what it comes to."""

    weighed: int = 0
    """The prompt tokens that it has asked admission for."""
    paid: int = 0
    """Apart from its streams' output, which is paid for as it is written."""
    total: int | None = None
    """Its prompt and completion tokens as its record has them, once it has ended."""
    settle: "Callable[[Caller], None] | None" = None
    """Makes what it has paid equal to `total`. It is set once the request has a stream."""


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
    session: int = 0
    """A hash of the name that the client gave its session, or 0."""
    keep_alive: Callable[[], None] | None = None
    """Set for a stream. It keeps the connection in use until the request is admitted."""
    is_spoken: bool = False
    audio: Audio | None = None
    """Set for a spoken answer, in the gateway's own process."""
    quota_left: int | None = None
    request_quota: Quota | None = None
    requests_left: int | None = None
    models: list[str] | None = None
    """The names that the key may ask for, or None for any."""
    key_name: str | None = None
    route: str = ""
    request_id: str | None = None
    service_class: str = DEFAULT_CLASS
    best_effort: bool = False
    siblings: Siblings = field(default_factory=Siblings, compare=False)
    streams: list[StreamAccount] = field(default_factory=list)
    prompts: Prompts = field(default_factory=Prompts)
    first_prompt_id: str | None = None
    bill: Bill = field(default_factory=Bill)
    model: str | None = None
    """The adapter that it asked for, if it asked for one."""
    memory: MemoryAccount | None = None
    media_bytes: int = 0
    """What is charged to `memory` for decoded media, until they have been preprocessed."""
    unread_ms: float = 0.0
    """How long it waited for the gateway to read it, which counts towards its first token."""
    admitted: bool = False
    """Whether one of the request's streams has been sent to a worker."""
    error: ApiError | None = None
    """Why the request was refused or has failed."""


# `HttpApp` sets this for each request. It reaches the engine client through vLLM's own handlers,
# which have no parameter for it.
CALLER: ContextVar[Caller] = ContextVar("caller")
