"""The innermost middleware of vLLM's application. It checks each request's route, key and limits.

Its answers pass through all of vLLM's own middleware, so they get its CORS headers too.
"""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Iterator, Mapping

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.routing import get_route_path  # type: ignore[attr-defined]
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from actors.api.caller import CALLER, Caller
from actors.api.errors import ApiError, gateway_stopped
from actors.api.memory import MemoryAccount, MemoryBudget
from actors.api.responses import HeldResponse, error_response
from actors.common.clock import now_ms
from actors.config.settings import Limits
from actors.gateway.access import Keyring, choose_class
from actors.gateway.asked import with_model
from actors.gateway.audio_request import audio_for
from actors.gateway.bodies import Body, Form
from actors.gateway.catalog import FORM_ROUTES, MODEL_ROUTES, WORK_ROUTES, Catalog, Destination
from actors.gateway.outcomes import Outcomes
from actors.gateway.sessions import session_of
from actors.gateway.spoken_response import SpokenResponse
from actors.gateway.turns import Turns
from actors.gateway.uploads import read_body

VLLM_ROUTES = dict.fromkeys(MODEL_ROUTES, "POST")
VLLM_ROUTES |= dict.fromkeys(("/v1/models", "/v1/models/NAME", "/version"), "GET")
KEYLESS_ROUTES = ("/health", "/ping", "/ready", "/metrics", "/version")
# Best-effort requests may fill a gateway only to this share of `open_requests` and of its memory.
BEST_EFFORT_SHARE = 0.75
# What a gateway holds for a request and for each of its streams, apart from the prompt.
REQUEST_BYTES, STREAM_BYTES = 48 << 10, 16 << 10

Page = Callable[[Headers], Awaitable[Response]]


class HttpApp:
    """Serves `pages` itself, and passes the requests that it accepts to their models.

    `vllm` has the routes that are no one model's.
    """

    def __init__(
        self,
        vllm: ASGIApp,
        catalog: Catalog,
        pages: Mapping[str, Page],
        keyring: Keyring,
        limits: Limits,
        memory: MemoryBudget,
        outcomes: Outcomes,
    ) -> None:
        self._vllm = vllm
        self._catalog = catalog
        self._pages = pages
        self._keyring = keyring
        self._limits = limits
        self._memory = memory
        self._outcomes = outcomes
        self._open_streams = 0
        self._uploads, self._turns = asyncio.Lock(), Turns()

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
            self._outcomes.refusals.labels(error.reason).inc()

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, method, headers = get_route_path(scope), scope["method"], Headers(scope=scope)
        if path.endswith("/") and path.rstrip("/") in VLLM_ROUTES:
            return await self._vllm(scope, receive, send)  # It redirects to the route.
        if path.startswith("/v1/models/"):
            path = "/v1/models/NAME"
        if method == "OPTIONS" and path in VLLM_ROUTES:
            return await self._vllm(scope, receive, send)
        caller = Caller() if path in KEYLESS_ROUTES else self._keyring.identify(headers)
        allowed = "GET" if path in self._pages else VLLM_ROUTES.get(path)
        if path.startswith("/v1/responses/"):
            raise _not_stored(None)
        if allowed is None:
            raise ApiError(404, f"The routes are {', '.join([*VLLM_ROUTES, *self._pages])}.")
        if method != allowed and (method, path) != ("POST", "/ping"):
            raise ApiError(405, f"{path} takes {allowed}.", headers={"Allow": allowed})
        if path in self._pages:
            return await (await self._pages[path](headers))(scope, receive, send)
        caller.route, caller.request_id = path, scope.get("request_id")
        if method == "GET":
            CALLER.set(caller)
            return await self._vllm(scope, receive, send)
        return await self._post(path, caller, scope, receive, send)

    async def _post(
        self, path: str, caller: Caller, scope: Scope, receive: Receive, send: Send
    ) -> None:
        response, arrived_ms = HeldResponse(caller, scope, receive, send), now_ms()
        headers, state = Headers(scope=scope), scope.setdefault("state", {})
        caller.memory = memory = MemoryAccount(self._memory)
        # With one model, even a request whose body is refused is on that model's account.
        model = None if self._catalog.has_several else self._catalog.destinations[0]
        reserved = 0
        try:
            # One stream is reserved while the body is read, and the rest once it says how many.
            reserved += self._reserve(1)
            memory.charge(REQUEST_BYTES, "another request")
            body = (Form if path in FORM_ROUTES else Body)(self._limits)
            if not (asked := await read_body(body, headers, receive, memory, self._uploads)):
                return
            caller.cache_salt, caller.session = asked.cache_salt, session_of(headers, caller.tenant)
            name = asked.model and await self._catalog.resolve(asked.model, caller, body.data)
            caller.model, model = name, self._catalog.find(path, name, caller.models)
            if model.count_request and path in WORK_ROUTES:
                await model.count_request(caller)
            if path == "/v1/responses" and asked.needs_store:
                raise _not_stored(asked.needs_store)
            if asked.audio:
                wanted = asked.audio, path, asked.streams, asked.streamed
                caller.audio, caller.is_spoken = audio_for(*wanted, model.voices), True
            caller.keep_alive = response.keep_alive if asked.streamed else None
            choose_class(caller, headers.get("x-service-class"), asked.flex, model.targets())
            reserved += self._reserve(asked.streams - 1, caller.best_effort)
            memory.share = BEST_EFFORT_SHARE if caller.best_effort else 1.0
            memory.charge(STREAM_BYTES * asked.streams, "its streams")
            # Once vLLM has taken the body, nothing here keeps it alive for the stream's duration.
            unread = [with_model(body, name) if name and name != asked.model else body.data]
            del body

            async def replay() -> Message:
                return {"type": "http.request", "body": unread.pop()} if unread else await receive()

            with self._within_share(model, asked.streams, memory.held_bytes):
                if not asked.heavy:
                    await self._turns.wait(caller, asked.loop_s)
                CALLER.set(caller)
                vllm = model.helper if asked.heavy else model.app
                if caller.audio:
                    await SpokenResponse(caller, caller.audio, response.send).run(
                        vllm, scope, replay
                    )
                else:
                    await vllm(scope, replay, response.send)
                await response.finish()
        except ApiError as error:
            self._count(error)
            await response.refuse(error)
        except asyncio.CancelledError:
            if self._catalog.is_closing:
                caller.error = gateway_stopped()
                response.status = response.status or caller.error.status
            raise
        finally:
            response.close()
            self._open_streams -= reserved
            memory.close()
            accounts = model.accounts if model else self._catalog.unmatched
            if accounts and path in WORK_ROUTES:
                if not model or caller.model not in model.adapters:
                    caller.model = None
                # Relies on vLLM's handlers leaving the response's id and usage in the state.
                metadata = state.get("request_metadata")
                accounts.close(caller, arrived_ms, response.status, metadata, headers)

    @contextlib.contextmanager
    def _within_share(self, model: Destination, streams: int, size: int) -> Iterator[None]:
        """One of several models may hold no more of the gateway than it leaves free."""
        free_streams = self._limits.open_requests - self._open_streams
        free_bytes = self._memory.total_bytes - self._memory.used_bytes
        too_much = model.open_streams > free_streams or model.body_bytes > free_bytes
        if too_much and self._catalog.has_several:
            message = "This model has its share of the gateway (open_requests, memory_bytes)."
            raise ApiError(429, message, retry_after_s=1)
        model.open_streams += streams
        model.body_bytes += size
        try:
            yield
        finally:
            model.open_streams -= streams
            model.body_bytes -= size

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


def _not_stored(field: str | None) -> ApiError:
    """vLLM's own answers suggest its store, which would be on only one of the gateways."""
    if field == "background":
        advice = "`background` cannot be used. Stream the response, or use `paceline batch`."
        return ApiError(400, f"Paceline does not store responses, so {advice}", param=field)
    advice = "Send the whole conversation in `input`, with no `previous_response_id`."
    return ApiError(404, f"Paceline does not store responses. {advice}", param=field)
