import asyncio
import io

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from PIL import Image
from vllm import envs
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY

from actors.api.caller import CALLER, Caller
from actors.engine.frontend.media import restrict_fetching
from benchmarks.harness.servers import free_port

pytestmark = pytest.mark.engine


@pytest.fixture(params=["on the loop", "on a thread, as pooling routes do"])
def fetch(request):
    """Fetches from a server of our own, which has two names. Returns the paths that it saw."""
    Image.new("RGB", (4, 4)).save(picture := io.BytesIO(), "PNG")
    seen, on_the_loop = [], request.param == "on the loop"

    port = free_port()

    async def answer(request):
        seen.append(request.path)
        if request.path.startswith("/to/"):
            raise web.HTTPFound(f"http://{request.path[4:]}:{request.url.port}/picture")
        return web.Response(body=picture.getvalue())

    async def run(allowed, path, scope=""):
        CALLER.set(Caller(cache_scope=scope))
        restrict_fetching()
        app = web.Application()
        app.router.add_get("/{path:.*}", answer)
        connector = MEDIA_CONNECTOR_REGISTRY.load(
            envs.VLLM_MEDIA_CONNECTOR, allowed_media_domains=allowed
        )
        session = await connector.connection.get_async_client()
        async with TestServer(app, host="127.0.0.1", port=port) as server, session:
            url = str(server.make_url(path))
            if on_the_loop:
                await connector.fetch_image_async(url)
            else:
                await asyncio.to_thread(connector.fetch_image, url)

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


def test_a_download_is_cached_for_its_tenant_alone(fetch, tmp_path, monkeypatch):
    run, seen = fetch
    monkeypatch.setenv("VLLM_MEDIA_CACHE", str(tmp_path))
    for scope, downloads in ("search", 1), ("ads", 2), ("search", 2):
        run(["127.0.0.1"], "/picture", scope)
        assert len(seen) == downloads
