from starlette.responses import Response

from actors.gateway.access import Keyring
from actors.gateway.http import HttpApp
from actors.gateway.outcomes import Outcomes
from actors.settings import RequestLimits

LIMITS = {"body_bytes": 2_000_000, "json_depth": 64, "prompts": 1024, "n": 128}


def http_app(vllm, keys=(), outcomes=None, open_requests=4096):
    """The gateway's HTTP layer in front of `vllm`, which may be any ASGI application."""

    async def empty_page():
        return Response()

    pages = dict.fromkeys(("/health", "/metrics", "/cluster"), empty_page)
    limits = RequestLimits(**LIMITS, open_requests=open_requests)
    return HttpApp(vllm, pages, Keyring(keys), limits, outcomes or Outcomes())
