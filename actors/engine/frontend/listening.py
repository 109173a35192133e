"""Gives a gateway's port the settings that `vllm serve` would give its own."""

import logging
import os
from argparse import Namespace
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send
from vllm import envs
from vllm.entrypoints.launchers.utils.ssl import SSLCertRefresher

from actors.api.errors import ApiError
from actors.api.listener import Listener
from actors.api.responses import error_response
from actors.config.settings import StartupError
from actors.engine.arguments import TLS_FLAGS, tls_faults


def listen(
    app: ASGIApp, arguments: Namespace, host: str, port: int | None, drain_s: float
) -> Listener | None:
    """None if the gateway has no port, and clients come through Ray Serve's proxy."""
    if port is None:
        if arguments.ssl_certfile or arguments.ssl_keyfile:
            raise StartupError(
                "--ssl-certfile cannot be used without `port`: Ray Serve's proxy has its own TLS "
                "settings, in `http_options`."
            )
        return None
    if faults := tls_faults(arguments):
        raise StartupError(faults[0])

    async def app_with_few_headers(scope: Scope, receive: Receive, send: Send) -> None:
        if len(scope["headers"]) > (most := arguments.h11_max_header_count):
            error = ApiError(431, f"The request has over {most} headers (--h11-max-header-count).")
            await error_response(error)(scope, receive, send)
        else:
            await app(scope, receive, send)

    options: dict[str, Any] = {
        name: getattr(arguments, name) for name in (*TLS_FLAGS, "h11_max_incomplete_event_size")
    }
    if "VLLM_HTTP_TIMEOUT_KEEP_ALIVE" in os.environ:
        options["timeout_keep_alive"] = envs.VLLM_HTTP_TIMEOUT_KEEP_ALIVE
    logging.getLogger("uvicorn").handlers = logging.getLogger("ray.serve").handlers
    listener = Listener(
        app_with_few_headers, host, port, drain_s, log_level=arguments.uvicorn_log_level, **options
    )
    if arguments.enable_ssl_refresh:
        files = arguments.ssl_keyfile, arguments.ssl_certfile, arguments.ssl_ca_certs
        listener.refresher = SSLCertRefresher(listener.tls, *files)
    return listener
