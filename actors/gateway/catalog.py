"""Finds the model that a request is for."""

import uuid
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from starlette.types import ASGIApp

from actors.api.caller import Caller
from actors.api.errors import ApiError, being_changed, unknown_model
from actors.gateway.accounts import Accounts
from actors.gateway.sessions import opening_of
from scheduler.gateway import aliases
from scheduler.targets import Targets

# Each route that has a `model`, with the tasks of which it needs one. With none, any will do. The
# tasks are vLLM's, and "score" for a model that scores a pair of texts.
MODEL_ROUTES: dict[str, tuple[str, ...]] = {
    "/v1/chat/completions": ("generate",),
    "/v1/chat/completions/batch": ("generate",),
    "/v1/completions": ("generate",),
    "/v1/responses": ("generate",),
    "/v1/messages": ("generate",),
    "/v1/messages/count_tokens": ("generate",),
    "/generative_scoring": ("generate",),
    "/v1/decisions": ("generate",),
    "/v1/systemone": ("generate", "classify"),
    "/v1/embeddings": ("embed",),
    "/v2/embed": ("embed",),
    "/classify": ("classify",),
    "/pooling": ("classify", "embed"),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), ("score", "embed")),
    **dict.fromkeys(("/v1/score", "/score"), ("score", "embed")),
    "/v1/audio/transcriptions": ("transcription",),
    "/v1/audio/translations": ("transcription",),
    "/tokenize": (),
    "/detokenize": (),
}
FORM_ROUTES = [path for path, tasks in MODEL_ROUTES.items() if "transcription" in tasks]
# Those that a replica works for, and that so have an account.
WORK_ROUTES = [path for path, tasks in MODEL_ROUTES.items() if tasks and "count_" not in path]
BATCH_ROUTES = [path for path in WORK_ROUTES if path not in FORM_ROUTES]


@dataclass
class Destination:
    """A model, as the HTTP layer sees it."""

    names: Sequence[str]
    tasks: Sequence[str]
    app: ASGIApp
    helper: ASGIApp
    """Takes the heavy requests, and answers as `app` would from another process."""
    accounts: Accounts
    targets: Callable[[], Targets]
    voices: Sequence[str] = ()
    adapters: dict[str, str | None] = field(default_factory=dict)
    """By name, each with the reason that it cannot be used, if there is one."""
    known_elsewhere: Collection[str] = ()
    """The names that other gateways know, as they do during an update."""
    count_request: Callable[[Caller], Awaitable[None]] | None = None
    """Raises if the caller's key has sent too many."""
    has_started: bool = True
    """It has had a replica, or could have woken one."""
    open_streams: int = 0
    body_bytes: int = 0
    """The memory that its open requests' bodies and streams were charged."""

    def serves(self, path: str) -> bool:
        return not MODEL_ROUTES[path] or any(task in self.tasks for task in MODEL_ROUTES[path])


class Catalog:
    def __init__(self, *destinations: Destination) -> None:
        self.destinations = list(destinations)
        self.broken: dict[str, str] = {}
        """The models that this gateway could not load, and why."""
        self.aliases: Mapping[str, Mapping[str, float]] = {}
        self.unmatched: Accounts | None = None
        """For the requests that are refused before their model is known."""
        self.is_coming: Callable[[str], Awaitable[bool]] | None = None
        """Whether Serve has been given a model of this name, perhaps after this gateway began."""
        self.is_closing = False
        """A request that is cancelled from now on has been cut off, and not left by its client."""
        self._openings = aliases.Openings()

    @property
    def has_several(self) -> bool:
        return len(self.destinations) + len(self.broken) > 1

    async def resolve(self, name: str, caller: Caller, body: bytes) -> str:
        """The model or adapter that is to answer a request for this name."""
        if not self.allows(name, caller.models):
            raise unknown_model(name)
        if (weights := self.aliases.get(name)) is None:
            is_known = name in self.broken or self._named(name)
            if not is_known and self.is_coming and await self.is_coming(name):
                raise being_changed(name)
            return name
        weights = {target: weight for target, weight in weights.items() if weight}
        started = {t: w for t, w in weights.items() if any(d.has_started for d in self._named(t))}
        session = caller.session.to_bytes(8, signed=True) if caller.session else None
        if not session and len(weights) > 1 and (opening := opening_of(body, caller.tenant)):
            session = self._openings.session(*opening)
        return aliases.choose(started or weights, session or uuid.uuid4().bytes)

    def allows(self, name: str, allowed: Collection[str] | None) -> bool:
        """`allowed` are a key's `models`. Any of a model's names stands for them all."""
        same = [other for d in self.destinations if name in d.names for other in d.names]
        return allowed is None or any(other in allowed for other in (name, *same))

    def listed(self, cards: list[dict[str, Any]], caller: Caller) -> list[dict[str, Any]]:
        """The entries of /v1/models, from those of the models and their adapters."""
        by_name = {card["id"]: card for card in cards}
        for alias, weights in self.aliases.items():
            if card := by_name.get(max(weights, key=weights.__getitem__)):
                by_name[alias] = card | {"id": alias}
        return [card for name, card in by_name.items() if self.allows(name, caller.models)]

    def _named(self, name: str | None) -> list[Destination]:
        return [d for d in self.destinations if name in d.names or name in d.adapters]

    def find(
        self, path: str, name: str | None, allowed: Collection[str] | None = None
    ) -> Destination:
        """On the routes of a cluster's only model, vLLM judges the name, as it would alone."""
        if name in self.broken:
            raise ApiError(503, f"The model `{name}` cannot be loaded: {self.broken[name]}")
        named = self._named(name)
        if name and not named and any(name in d.known_elsewhere for d in self.destinations):
            raise being_changed(name)
        if not self.has_several and (not name or self.destinations[0].serves(path)):
            found = self.destinations
        elif name:
            if not (found := named):
                raise unknown_model(name)
        else:
            found = [d for d in self.destinations if d.serves(path)]
        if not name:
            found = [d for d in found if self.allows(d.names[0], allowed)]
        if len(found) != 1 or (self.broken and not name):
            names = ", ".join(d.names[0] for d in found if d.serves(path)) or "none"
            raise ApiError(400, f"Give a `model`. This route's are: {names}.", param="model")
        (destination,) = found
        if not destination.serves(path):
            routes = ", ".join(filter(destination.serves, WORK_ROUTES))
            message = f"The model `{destination.names[0]}` does not serve {path}. Use {routes}."
            raise ApiError(400, message, param="model")
        if fault := destination.adapters.get(name or ""):
            raise ApiError(400, fault, param="model")
        return destination
