"""The ASGI application that stands before vLLM's: routes, keys, limits, and honest statuses."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from actors.gateway.access import Keyring, check_body, too_large
from actors.gateway.caller import CALLER, ApiError, Caller
from actors.gateway.outcomes import Outcomes
from actors.settings import Limits

VLLM_ROUTES = {
    "/v1/chat/completions": "POST",
    "/v1/completions": "POST",
    "/v1/responses": "POST",
    "/v1/messages": "POST",
    "/v1/messages/count_tokens": "POST",
    "/v1/models": "GET",
    "/tokenize": "POST",
    "/detokenize": "POST",
}
OPEN_ROUTES = ("/health", "/metrics")
REFUSAL_REASONS = {401: "unauthorized", 429: "gateway_full"}
# vLLM reads a body on the loop that delivers tokens, and takes some ten times as long as our check.
# Large ones are spaced by twice that, so that a burst of them does not add up to one long stall.
LARGE_BODY_BYTES = 1 << 15
SPACING_CHECKS = 20
MOST_SPACING_S = 0.1

Page = Callable[[], Awaitable[Response]]


class HttpApp:
    def __init__(
        self,
        vllm: ASGIApp,
        pages: Mapping[str, Page],
        keyring: Keyring,
        limits: Limits,
        outcomes: Outcomes,
    ) -> None:
        self._vllm = vllm
        self._pages = pages
        self._keyring = keyring
        self._limits = limits
        self._outcomes = outcomes
        self._open = 0
        self._large_bodies = asyncio.Lock()
        self._next_large_s = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            for done in ("lifespan.startup.complete", "lifespan.shutdown.complete"):
                await receive()
                await send({"type": done})
        elif scope["type"] == "http":
            try:
                await self._serve(scope, receive, send)
            except ApiError as error:
                if error.status not in (404, 405, 503):
                    self._outcomes.refusals.labels(
                        REFUSAL_REASONS.get(error.status, "bad_request")
                    ).inc()
                await _response(error)(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))
        method, headers = scope["method"], Headers(scope=scope)
        if method == "OPTIONS" and path in VLLM_ROUTES:
            # A browser's preflight carries no key. vLLM answers it.
            return await self._vllm(scope, receive, send)
        caller = Caller() if path in OPEN_ROUTES else self._keyring.identify(headers)
        allowed = "GET" if path in self._pages else VLLM_ROUTES.get(path)
        if allowed is None:
            raise ApiError(404, f"The routes are {', '.join([*VLLM_ROUTES, *self._pages])}.")
        if method != allowed:
            raise ApiError(405, f"{path} takes {allowed}.")
        if path in self._pages:
            return await (await self._pages[path]())(scope, receive, send)
        if method == "GET":
            return await self._vllm(scope, receive, send)
        return await self._generate(caller, scope, receive, send)

    async def _generate(self, caller: Caller, scope: Scope, receive: Receive, send: Send) -> None:
        held = self._hold(1)
        try:
            body = await self._read(Headers(scope=scope), receive)
            if body is None:
                return
            held += self._hold(await self._check(body) - 1)
            unread = [body]
            del body

            async def replay() -> Message:
                return {"type": "http.request", "body": unread.pop()} if unread else await receive()

            CALLER.set(caller)
            response = _HeldResponse(caller, scope, receive, send)
            await self._vllm(scope, replay, response.send)
            await response.finish()
        finally:
            self._open -= held

    async def _check(self, body: bytes) -> int:
        if len(body) < LARGE_BODY_BYTES:
            return check_body(body, self._limits)
        async with self._large_bodies:
            await asyncio.sleep(self._next_large_s - time.monotonic())
            began_s = time.thread_time()
            streams = check_body(body, self._limits)
            spacing_s = min(SPACING_CHECKS * (time.thread_time() - began_s), MOST_SPACING_S)
            self._next_large_s = time.monotonic() + spacing_s
        return streams

    def _hold(self, streams: int) -> int:
        most = self._limits.open_requests
        if streams >= most > 1:
            raise ApiError(400, f"Prompts times n is over the limit of {most} (open_requests).")
        if self._open + streams > most:
            message = f"This gateway is at its limit of {most} requests (open_requests)."
            raise ApiError(429, message, retry_after_s=1)
        self._open += streams
        return streams

    async def _read(self, headers: Headers, receive: Receive) -> bytes | None:
        """The whole body, or None if the client went away."""
        declared = headers.get("content-length", "")
        if declared.isdecimal() and int(declared[:20]) > self._limits.body_bytes:
            raise too_large(self._limits)
        body = bytearray()
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            if len(body) > self._limits.body_bytes:
                raise too_large(self._limits)
            if not message.get("more_body"):
                return bytes(body)
        return None


class _HeldResponse:
    """vLLM sends a stream's 200 before asking for admission. This holds it until the answer."""

    def __init__(self, caller: Caller, scope: Scope, receive: Receive, send: Send) -> None:
        self._caller = caller
        self._client = scope, receive, send
        self._send = send
        self._held: list[Message] = []
        self._released = False
        self._ended = False

    async def send(self, message: Message) -> None:
        if self._ended:
            return
        if self._released:
            self._ended = not message.get("more_body")
            await self._send(message)
        elif self._caller.error is not None:
            self._ended = True
            await _response(self._caller.error)(*self._client)
        else:
            self._held.append(message)
            is_body = message["type"] == "http.response.body"
            if is_body and (self._caller.admitted or not message.get("more_body")):
                self._released, self._ended = True, not message.get("more_body")
                while self._held:
                    await self._send(self._held.pop(0))

    async def finish(self) -> None:
        """On an error, the Responses API breaks off without a word. This says what happened."""
        if self._caller.error is not None:
            event = b"event: error\ndata: %b\n\n" % bytes(_response(self._caller.error).body)
            await self.send({"type": "http.response.body", "body": event})


def _response(error: ApiError) -> Response:
    detail = {"message": error.message, "type": error.kind, "param": error.param}
    retry = {} if error.retry_after_s is None else {"Retry-After": str(error.retry_after_s)}
    body = {"type": "error", "error": detail | {"code": error.status.value}}
    return JSONResponse(body, error.status, retry)
