"""A request's progress through a simulation."""

import math
from dataclasses import dataclass, field

from scheduler.messages import NO_SESSION, SessionHint
from scheduler.simulation.cache import Holding
from scheduler.simulation.workload import Request
from scheduler.targets import DEFAULT_CLASS


@dataclass(slots=True, eq=False)
class Job:
    """One request, and how far it has come."""

    id: str
    request: Request
    deadline_ms: float
    """When the judge wants its first token. Policies work out their own, in `due_ms`."""
    gap_ms: float = math.inf
    """Its class's gap target. A best-effort request has neither that nor a deadline."""
    best_effort: bool = False
    service_class: str = DEFAULT_CLASS
    """Its request's class, or the default if that is not defined."""
    due_ms: float = 0.0
    hint: SessionHint = NO_SESSION
    found_tokens: int = 0
    """The prompt tokens that it found cached."""
    loaded_tokens: int = 0
    """Those of them that were in a host cache."""
    handed_over: bool = False
    """Another replica has computed its prompt, and sent the cache here."""
    generated: int = 0
    computed: int = 0
    """Tokens in the cache. While it waits, those that it is expected to find there."""
    holding: Holding = field(default_factory=Holding)
    first_token_ms: float = math.inf
    last_token_ms: float = 0.0
    slow_gaps: int = 0
    stalls: int = 0
    spoilt: bool = False
    """It has missed a target, and can no longer be good."""
    ended: bool = False

    @property
    def tokens(self) -> int:
        return self.request.prompt_tokens + self.generated
