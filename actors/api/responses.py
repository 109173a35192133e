"""Turns an `ApiError` into an HTTP status where it can, and into an error event where it cannot."""

import asyncio
import math
from collections.abc import Iterator

from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from actors.api.caller import Caller
from actors.api.errors import ApiError

# Well within the minute after which many proxies cut a silent connection.
KEEP_ALIVE_S = 10.0
KEEP_ALIVE = b": waiting for room in the caches\n\n"


class HeldResponse:
    """Holds back vLLM's response until the request has been admitted or refused.

    vLLM sends a stream's 200 before it submits the request. If the request is then refused, the
    client gets the refusal's status in its place. The first keep-alive comment, ours or vLLM's,
    ends the hold, since a proxy would otherwise cut the connection.
    """

    def __init__(self, caller: Caller, scope: Scope, receive: Receive, send: Send) -> None:
        self._caller = caller
        self.status: int | None = None
        """What the client was sent, if anything."""
        self._scope, self._receive = scope, receive
        self._send_to_client = send
        self._held: list[Message] = []
        self._released = False
        self._ended = False
        self._keeping: asyncio.Task[None] | None = None

    def keep_alive(self) -> None:
        self._keeping = self._keeping or asyncio.create_task(self._keep_alive())

    async def _keep_alive(self) -> None:
        while not (self._ended or self._caller.admitted):
            await asyncio.sleep(KEEP_ALIVE_S)
            if (self._held or self._released) and not (self._caller.admitted or self._caller.error):
                await self.send(
                    {"type": "http.response.body", "body": KEEP_ALIVE, "more_body": True}
                )

    def close(self) -> None:
        self._caller.keep_alive = None  # The cycle would keep the request until a full scan.
        if self._keeping:
            self._keeping.cancel()

    async def send(self, message: Message) -> None:
        if self._ended:
            return
        if self._released:
            self._ended = not message.get("more_body")
            await self._send(message)
        elif self._caller.error is not None:
            await self.refuse(self._caller.error)
        else:
            self._held.append(message)
            is_body = message["type"] == "http.response.body"
            is_comment = is_body and message.get("body", b"")[:1] == b":"
            if is_comment or (is_body and (self._caller.admitted or not message.get("more_body"))):
                self._released, self._ended = True, not message.get("more_body")
                while self._held:
                    await self._send(self._held.pop(0))

    async def refuse(self, error: ApiError) -> None:
        self._caller.error = error
        if self._released:
            await self.finish()
        elif not self._ended:
            self._ended = True
            await error_response(error)(self._scope, self._receive, self._send)

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            if self._caller.quota or self._caller.request_quota:
                message["headers"] = [*message["headers"], *_rate_limit_headers(self._caller)]
        await self._send_to_client(message)

    async def finish(self) -> None:
        """Ends a failed stream with an error event, if vLLM has not: its Responses API does not."""
        if self._caller.error is not None:
            event = b"event: error\ndata: %b\n\n" % bytes(error_response(self._caller.error).body)
            await self.send({"type": "http.response.body", "body": event})


def _rate_limit_headers(caller: Caller) -> Iterator[tuple[bytes, bytes]]:
    """OpenAI's. What is left is known only if it has been counted for this request."""
    for kind, quota, left in (
        ("tokens", caller.quota, caller.quota_left),
        ("requests", caller.request_quota, caller.requests_left),
    ):
        values: dict[str, object] = {"limit": quota.per_minute} if quota else {}
        if quota and left is not None:
            reset_s = math.ceil(60 * (1 - left / quota.per_minute))
            values |= {"remaining": left, "reset": f"{reset_s}s"}
        for name, value in values.items():
            yield f"x-ratelimit-{name}-{kind}".encode(), f"{value}".encode()


def error_response(error: ApiError) -> Response:
    """The body has a form that both OpenAI's and Anthropic's clients read."""
    detail = {"message": error.message, "type": error.kind, "param": error.param}
    retry = {} if error.retry_after_s is None else {"Retry-After": str(error.retry_after_s)}
    body = {"type": "error", "error": detail | {"code": error.status.value}}
    return JSONResponse(body, error.status, retry | error.headers)
