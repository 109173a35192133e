"""What one HTTP request's handlers share: who sent it, and whether it was admitted or failed."""

from contextvars import ContextVar
from dataclasses import dataclass
from http import HTTPStatus


class ApiError(Exception):
    """An error for the client. `kind` and `param` are the `type` and `param` of OpenAI's errors."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        kind: str | None = None,
        param: str | None = None,
        retry_after_s: int | None = None,
    ) -> None:
        super().__init__(message)
        self.status = HTTPStatus(status)
        self.message = message
        self.kind = kind or self.status.phrase.replace(" ", "") + "Error"
        self.param = param
        self.retry_after_s = retry_after_s


@dataclass
class Caller:
    tenant: str = ""
    best_priority: int | None = None
    """The most urgent priority that the caller's key may ask for. Lower numbers are more urgent."""
    admitted: bool = False
    """Whether one of the request's streams has been sent to a worker."""
    error: ApiError | None = None
    """Why the request was refused or has failed."""


# `HttpApp` sets this for each request. It reaches the engine client through vLLM's own handlers,
# which have no parameter for it.
CALLER: ContextVar[Caller] = ContextVar("caller")
