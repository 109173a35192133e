"""The error that a client gets from the gateway itself."""

from http import HTTPStatus

# The reason in metrics and the request log, where an error gives none of its own.
REASONS = {401: "unauthorized", 403: "unauthorized", 404: "not_found", 429: "gateway_full"}


def reason_for(status: int) -> str:
    return REASONS.get(status, "bad_request" if status < 500 else "unavailable")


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
        reason: str | None = None,
    ) -> None:
        super().__init__(status, message)  # Unpickling calls the constructor with these.
        self.status = HTTPStatus(status)
        self.message = message
        self.kind = kind or self.status.phrase.replace(" ", "") + "Error"
        self.param = param
        self.retry_after_s = retry_after_s
        self.headers = headers or {}
        self.reason = reason or reason_for(status)

    def __str__(self) -> str:
        return self.message


def unknown_model(name: str) -> ApiError:
    return ApiError(404, f"The model `{name}` does not exist.", param="model")


def being_changed(name: str) -> ApiError:
    message = f"The model `{name}` is being added or removed. Try again."
    return ApiError(503, message, retry_after_s=1, headers={"Connection": "close"})


def gateway_stopped() -> ApiError:
    return ApiError(
        503,
        "This gateway stopped before the request ended. Send it again.",
        retry_after_s=1,
        headers={"Connection": "close"},
        reason="gateway_stopped",
    )
