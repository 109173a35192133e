"""A gateway's own HTTP port, which spares each token a trip through Serve's proxy."""

import asyncio
import contextlib
import hashlib
import ipaddress
import math
import socket
from collections.abc import Iterator
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.flow_control import CLOSE_HEADER
from uvicorn.protocols.http.h11_impl import H11Protocol

from actors.api.errors import gateway_stopped
from actors.api.responses import error_response
from actors.config.settings import StartupError

BACKLOG = 4096
# Longer than clients keep an idle connection, so that none sends on one that has just been closed.
KEEP_ALIVE_S = 75
# Behind a load balancer, a connection this old is closed after its next answer. Its client would
# otherwise stay with a gateway that the balancer has left.
CONNECTION_AGE_S = 30
# Reads of over this size share this speed, which takes about a third of a gateway's time.
SMALL_BYTES, UPLOAD_BYTES_PER_S = 1 << 14, 1e8


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def bind(host: str, port: int, *, shared: bool) -> socket.socket:
    """Gateways on one node share the port, and the kernel spreads connections among them."""
    ipv6 = ":" in host
    try:
        return socket.create_server(
            (host, port),
            family=socket.AF_INET6 if ipv6 else socket.AF_INET,
            backlog=BACKLOG,
            reuse_port=shared,
            # As under `vllm serve`, `::` takes IPv4 clients too.
            dualstack_ipv6=ipv6 and socket.has_dualstack_ipv6(),
        )
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (")[0]
        raise StartupError(
            f"Cannot listen on {host}:{port}: {cause}. Choose another --host or --port."
        ) from error


@contextlib.contextmanager
def reserve_port(host: str, port: int) -> Iterator[None]:
    """Fails if the port is in use, or if another `paceline serve` is about to use it.

    Gateways bind their port long after the start, and share it. Two clusters that started together
    would otherwise each get half of the connections.
    """
    bind(host, port, shared=False).close()
    name = hashlib.sha256(f"{host}:{port}".encode()).hexdigest()
    with socket.socket(socket.AF_UNIX) as reservation:
        try:
            # An abstract name has one holder in a network namespace, and is freed when that exits.
            reservation.bind(f"\0paceline-port-{name}")
        except OSError:
            raise StartupError(
                f"Another `paceline serve` is starting on {host}:{port}. Choose another --port."
            ) from None
        yield


class _Connection(H11Protocol):
    """h11 reads the body of a request that offers `Upgrade: h2c`, as Java's do. httptools drops it.

    uvicorn times a connection out only if it is silent from the end of a response. This also covers
    one that stops before or within its headers. Relies on uvicorn's `cycle` and keep-alive timer.
    """

    next_turn_s = 0.0
    most_age_s = math.inf
    _held: list[bytes] | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._made_s = self.loop.time()
        self._time_out_if_idle()

    def data_received(self, data: bytes) -> None:
        """Large reads take turns. Hundreds of uploads would otherwise fill one pass of the loop,
        even refused ones, which uvicorn reads to the end so that their clients see the refusal."""
        if self._held is None and len(data) > SMALL_BYTES:
            now_s = self.loop.time()
            turn_s = max(self.next_turn_s, now_s)
            _Connection.next_turn_s = turn_s + len(data) / UPLOAD_BYTES_PER_S
            if turn_s > now_s + 0.002:
                self._held = []
                self.loop.call_at(turn_s, self._take_held)
        if self._held is None:
            self._take(data)
        else:
            self._held.append(data)
            self.flow.pause_reading()

    def _take_held(self) -> None:
        held, self._held = self._held or [], None
        if not self.transport.is_closing():
            self.flow.resume_reading()
            self._take(b"".join(held))

    def _take(self, data: bytes) -> None:
        before = self.cycle
        super().data_received(data)
        age_s = self.loop.time() - self._made_s
        if self.cycle is not before and age_s >= self.most_age_s:
            self.cycle.default_headers = [*self.cycle.default_headers, CLOSE_HEADER]
        self._time_out_if_idle()

    def _time_out_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self._unset_keepalive_if_required()
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.transport.close
            )


def _refusing_when_cut_off(app: ASGIApp) -> ASGIApp:
    """uvicorn cancels the requests that outlast the drain. Its own answer to them is a 500, which
    clients take for the request's fault. A response that has begun is left unfinished."""

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False

        async def send_and_note(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        try:
            await app(scope, receive, send_and_note)
        except asyncio.CancelledError:
            if not has_begun:
                await error_response(gateway_stopped())(scope, receive, send)

    return wrapped


class Listener:
    def __init__(self, app: ASGIApp, host: str, port: int, drain_s: float, **options: Any) -> None:
        """`options` are uvicorn's."""
        options.setdefault("timeout_keep_alive", KEEP_ALIVE_S)

        class Connection(_Connection):
            """This listener's own."""

        self._connections = Connection
        config = uvicorn.Config(
            _refusing_when_cut_off(app),
            interface="asgi3",
            http=Connection,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            backlog=BACKLOG,
            timeout_graceful_shutdown=int(drain_s),
            **options,
        )
        config.load()
        self.tls = config.ssl
        self.refresher: Any = None
        """What reloads `tls` when its files change, if anything does."""
        self._server = uvicorn.Server(config)
        self._serving = asyncio.create_task(self._server.serve([bind(host, port, shared=True)]))

    def limit_age_of_connections(self, age_s: float = CONNECTION_AGE_S) -> None:
        self._connections.most_age_s = age_s

    @property
    def died(self) -> bool:
        return self._serving.done() and not self._server.should_exit

    async def close(self) -> None:
        """Takes no more connections, and waits for the open requests."""
        if self.refresher is not None:
            self.refresher.stop()
        self._server.should_exit = True
        await self._serving
        # uvicorn does not wait for those that it cancels, which have yet to answer and be logged.
        if cancelled := self._server.server_state.tasks:
            await asyncio.wait(cancelled, timeout=1)
