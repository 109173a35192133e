from starlette.responses import Response

from actors.gateway.access import Keyring
from actors.gateway.http import HttpApp
from actors.gateway.outcomes import Outcomes
from actors.settings import Limits


def http_app(vllm, keys=(), **limits):
    """The gateway's HTTP layer in front of `vllm`, which may be any ASGI application."""

    async def empty_page():
        return Response()

    pages = dict.fromkeys(("/health", "/metrics", "/cluster"), empty_page)
    return HttpApp(vllm, pages, Keyring(keys), Limits(**limits), Outcomes())
