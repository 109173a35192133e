from starlette.responses import Response

from actors.gateway.access import Keyring
from actors.gateway.http import HttpApp
from actors.gateway.outcomes import Outcomes
from actors.settings import Limits


def http_app(vllm, keys=(), outcomes=None, open_requests=20_000):
    """The gateway's HTTP layer in front of `vllm`, which may be any ASGI application."""

    async def empty_page():
        return Response()

    pages = dict.fromkeys(("/health", "/metrics", "/cluster"), empty_page)
    limits = Limits(body_bytes=2_000_000, open_requests=open_requests)
    return HttpApp(vllm, pages, Keyring(keys), limits, outcomes or Outcomes())
