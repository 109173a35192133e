"""Finds the model that a request is for."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from starlette.types import ASGIApp

from actors.api.errors import ApiError, unknown_model
from actors.gateway.accounts import Accounts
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
    """The models and adapters that other gateways know, as they do during an update."""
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
        """On the routes of a cluster's only model, vLLM judges the name, as it would alone."""
        if name in self.broken:
            raise ApiError(503, f"The model `{name}` cannot be loaded: {self.broken[name]}")
        named = [d for d in self.destinations if name in d.names or name in d.adapters]
        if not named and any(name in d.known_elsewhere for d in self.destinations):
            message = f"The model `{name}` is being added or removed. Try again."
            raise ApiError(503, message, retry_after_s=1, headers={"Connection": "close"})
        if not self.has_several and (not name or self.destinations[0].serves(path)):
            found = self.destinations
        elif name:
            if not (found := named):
                raise unknown_model(name)
        else:
            found = [d for d in self.destinations if d.serves(path)]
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
