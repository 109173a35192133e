"""A gateway's own HTTP port, which spares each token a trip through Serve's proxy."""

import asyncio
import ipaddress
import logging
import socket

import uvicorn
from starlette.types import ASGIApp

from actors.settings import StartupError

BACKLOG = 4096
# Longer than clients keep a connection, so that they never send into one that we have just closed.
KEEP_ALIVE_S = 75


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def bind(host: str, port: int, *, shared: bool) -> socket.socket:
    """Gateways on one node share the port, and the kernel deals connections out among them."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG, reuse_port=shared)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (")[0]
        raise StartupError(
            f"Cannot listen on {host}:{port}: {cause}. Choose another --host or --port."
        ) from error


class Listener:
    def __init__(self, app: ASGIApp, host: str, port: int, drain_s: float) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level=logging.WARNING,
            access_log=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=int(drain_s),
        )
        self._server = uvicorn.Server(config)
        self._serving = asyncio.create_task(self._server.serve([bind(host, port, shared=True)]))

    @property
    def died(self) -> bool:
        return self._serving.done() and not self._server.should_exit

    async def close(self) -> None:
        """Takes no more connections, and waits for the open requests."""
        self._server.should_exit = True
        await self._serving
