import asyncio
import io

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from PIL import Image
from vllm import envs
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY

from actors.engine.frontend.media import restrict_fetching

pytestmark = pytest.mark.engine


@pytest.fixture
def fetch():
    """Fetches from a server of our own, which has two names. Returns the paths that it saw."""
    Image.new("RGB", (4, 4)).save(picture := io.BytesIO(), "PNG")
    seen = []

    async def answer(request):
        seen.append(request.path)
        if request.path.startswith("/to/"):
            raise web.HTTPFound(f"http://{request.path[4:]}:{request.url.port}/picture")
        return web.Response(body=picture.getvalue())

    async def run(allowed, path):
        restrict_fetching()
        app = web.Application()
        app.router.add_get("/{path:.*}", answer)
        connector = MEDIA_CONNECTOR_REGISTRY.load(
            envs.VLLM_MEDIA_CONNECTOR, allowed_media_domains=allowed
        )
        session = await connector.connection.get_async_client()
        async with TestServer(app, host="127.0.0.1") as server, session:
            await connector.fetch_image_async(str(server.make_url(path)))

    return lambda *args: asyncio.run(run(*args)), seen


def test_nothing_is_fetched_by_default(fetch):
    run, seen = fetch
    with pytest.raises(VLLMValidationError, match="--allowed-media-domains"):
        run([], "/picture")
    assert seen == []


def test_a_redirect_is_followed_only_to_a_named_host(fetch):
    run, seen = fetch
    run(["127.0.0.1"], "/to/127.0.0.1")
    with pytest.raises(VLLMValidationError, match=r"'localhost'.*--allowed-media-domains"):
        run(["127.0.0.1"], "/to/localhost")
    assert seen == ["/to/127.0.0.1", "/picture", "/to/localhost"]
