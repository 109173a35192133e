"""What one HTTP request's handlers share: who is asking, and how the request has fared."""

from contextvars import ContextVar
from dataclasses import dataclass
from http import HTTPStatus


class ApiError(Exception):
    """An answer other than 200, in the form that OpenAI's and Anthropic's clients both read."""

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
    admitted: bool = False
    error: ApiError | None = None


CALLER: ContextVar[Caller] = ContextVar("caller")
