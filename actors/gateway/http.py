"""The ASGI application in front of vLLM's. It checks each request's route, key and limits."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Mapping

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from actors.gateway.access import Asked, Keyring, check_body, choose_class, too_large
from actors.gateway.accounts import Accounts
from actors.gateway.caller import CALLER, ApiError, Caller
from actors.gateway.outcomes import Outcomes
from actors.gateway.responses import HeldResponse, error_response
from actors.replica import now_ms
from actors.settings import Limits
from scheduler.targets import Targets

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
GENERATING_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
KEYLESS_ROUTES = ("/health", "/metrics")
REFUSAL_REASONS = {401: "unauthorized", 403: "unauthorized", 429: "gateway_full"}
# Best-effort requests may fill a gateway only to this share of `open_requests`.
BEST_EFFORT_SHARE = 0.75
# vLLM parses a body on the event loop that also delivers tokens, and takes about 10 times as long
# as `check_body` does. So bodies of 32 KiB or more go to vLLM one at a time, 20 times the check's
# duration apart and at most 0.1 s. A burst of them then cannot stall every stream at once.
LARGE_BODY_BYTES = 1 << 15
SPACING_FACTOR = 20
MAX_SPACING_S = 0.1

Page = Callable[[], Awaitable[Response]]


class HttpApp:
    """Serves `pages` itself, and passes the requests for `VLLM_ROUTES` that it accepts to vLLM."""

    def __init__(
        self,
        vllm: ASGIApp,
        pages: Mapping[str, Page],
        keyring: Keyring,
        limits: Limits,
        outcomes: Outcomes,
        accounts: Accounts,
        targets: Callable[[], Targets],
    ) -> None:
        self._targets = targets
        self._accounts = accounts
        self._vllm = vllm
        self._pages = pages
        self._keyring = keyring
        self._limits = limits
        self._outcomes = outcomes
        self._open_streams = 0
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
                self._count(error)
                await error_response(error)(scope, receive, send)

    def _count(self, error: ApiError) -> None:
        if error.status not in (404, 405, 503):
            self._outcomes.refusals.labels(REFUSAL_REASONS.get(error.status, "bad_request")).inc()

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))
        method, headers = scope["method"], Headers(scope=scope)
        if method == "OPTIONS" and path in VLLM_ROUTES:
            # A browser's CORS preflight carries no key. vLLM's middleware answers it.
            return await self._vllm(scope, receive, send)
        caller = Caller() if path in KEYLESS_ROUTES else self._keyring.identify(headers)
        allowed = "GET" if path in self._pages else VLLM_ROUTES.get(path)
        if allowed is None:
            raise ApiError(404, f"The routes are {', '.join([*VLLM_ROUTES, *self._pages])}.")
        if method != allowed:
            raise ApiError(405, f"{path} takes {allowed}.")
        if path in self._pages:
            return await (await self._pages[path]())(scope, receive, send)
        if method == "GET":
            return await self._vllm(scope, receive, send)
        response, arrived_ms = HeldResponse(caller, scope, receive, send), now_ms()
        state = scope.setdefault("state", {})
        try:
            await self._post(caller, scope, receive, response)
        except ApiError as error:
            self._count(error)
            await response.refuse(error)
        finally:
            if path in GENERATING_ROUTES:
                # Relies on vLLM's handlers leaving the response's id and usage in the state.
                metadata = state.get("request_metadata")
                self._accounts.close(caller, arrived_ms, response.status, metadata, headers)

    async def _post(
        self, caller: Caller, scope: Scope, receive: Receive, response: HeldResponse
    ) -> None:
        # One stream is reserved while the body is read, and the rest once it says how many.
        reserved = self._reserve(1)
        try:
            body = await self._read_body(headers := Headers(scope=scope), receive)
            if body is None:
                return
            asked = await self._check(body)
            choose_class(caller, headers.get("x-service-class"), asked.flex, self._targets())
            reserved += self._reserve(asked.streams - 1, caller.best_effort)
            # Once vLLM has taken the body, nothing here keeps it alive for the stream's duration.
            unread = [body]
            del body

            async def replay() -> Message:
                return {"type": "http.request", "body": unread.pop()} if unread else await receive()

            CALLER.set(caller)
            await self._vllm(scope, replay, response.send)
            await response.finish()
        finally:
            self._open_streams -= reserved

    async def _check(self, body: bytes) -> Asked:
        """A large body first waits for its turn."""
        if len(body) < LARGE_BODY_BYTES:
            return check_body(body, self._limits)
        async with self._large_bodies:
            await asyncio.sleep(self._next_large_s - time.monotonic())
            began_s = time.thread_time()
            asked = check_body(body, self._limits)
            spacing_s = min(SPACING_FACTOR * (time.thread_time() - began_s), MAX_SPACING_S)
            self._next_large_s = time.monotonic() + spacing_s
        return asked

    def _reserve(self, streams: int, best_effort: bool = False) -> int:
        """Counts more streams against `open_requests`, and returns how many to release later."""
        limit = self._limits.open_requests
        if best_effort:
            limit = math.ceil(BEST_EFFORT_SHARE * limit)
        if streams >= limit > 1:
            raise ApiError(400, f"Prompts times n is over the limit of {limit} (open_requests).")
        if self._open_streams + streams > limit:
            message = f"This gateway is at its limit of {limit} requests (open_requests)."
            raise ApiError(429, message, retry_after_s=1)
        self._open_streams += streams
        return streams

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes | None:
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
