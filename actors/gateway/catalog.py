"""Finds the model that a request is for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from starlette.types import ASGIApp

from actors.gateway.accounts import Accounts
from actors.gateway.errors import ApiError, unknown_model
from scheduler.targets import Targets

# Each route that has a `model`, with vLLM's tasks of which it needs one. With none, any will do.
MODEL_ROUTES: dict[str, tuple[str, ...]] = {
    "/v1/chat/completions": ("generate",),
    "/v1/completions": ("generate",),
    "/v1/responses": ("generate",),
    "/v1/messages": ("generate",),
    "/v1/messages/count_tokens": ("generate",),
    "/v1/embeddings": ("embed",),
    "/v1/rerank": ("classify", "embed"),
    "/v1/score": ("classify", "embed"),
    "/v1/audio/transcriptions": ("transcription",),
    "/tokenize": (),
    "/detokenize": (),
}
FORM_ROUTE = "/v1/audio/transcriptions"
# Those that a replica works for, and that so have an account.
WORK_ROUTES = [path for path, tasks in MODEL_ROUTES.items() if tasks and "count_" not in path]
BATCH_ROUTES = [path for path in WORK_ROUTES if path != FORM_ROUTE]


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
    adapters: dict[str, str | None] = field(default_factory=dict)
    """By name, each with the reason that it cannot be used, if there is one."""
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

    @property
    def has_several(self) -> bool:
        return len(self.destinations) + len(self.broken) > 1

    def find(self, path: str, name: str | None) -> Destination:
        """With one model, vLLM judges the name, as it would alone."""
        if name in self.broken:
            raise ApiError(503, f"The model `{name}` cannot be loaded: {self.broken[name]}")
        if not self.has_several:
            found = self.destinations
        elif name:
            found = [d for d in self.destinations if name in d.names or name in d.adapters]
            if not found:
                raise unknown_model(name)
        else:
            found = [d for d in self.destinations if d.serves(path)]
        if len(found) != 1 or (self.broken and not name):
            names = ", ".join(d.names[0] for d in found if d.serves(path)) or "none"
            raise ApiError(400, f"Give a `model`. This route's are: {names}.", param="model")
        (destination,) = found
        if not destination.serves(path):
            message = f"The model `{destination.names[0]}` does not serve {path}."
            raise ApiError(400, message, param="model")
        if fault := destination.adapters.get(name or ""):
            raise ApiError(400, fault, param="model")
        return destination
