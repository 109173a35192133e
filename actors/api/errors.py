"""The error that a client gets from the gateway itself."""

from http import HTTPStatus


class ApiError(Exception):
    """`kind` and `param` are the `type` and `param` of OpenAI's errors."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        kind: str | None = None,
        param: str | None = None,
        retry_after_s: int | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(status, message)  # Unpickling calls the constructor with these.
        self.status = HTTPStatus(status)
        self.message = message
        self.kind = kind or self.status.phrase.replace(" ", "") + "Error"
        self.param = param
        self.retry_after_s = retry_after_s
        self.headers = headers or {}

    def __str__(self) -> str:
        return self.message


def unknown_model(name: str) -> ApiError:
    return ApiError(404, f"The model `{name}` does not exist.", param="model")
