"""Lets a gateway fetch media only from the hosts that the operator has named, within its memory."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import aiohttp
import requests
from urllib3.util import parse_url
from vllm import envs
from vllm.connections import HTTPConnection
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY, MediaConnector

from actors.api.caller import CALLER, Caller
from actors.engine.frontend.cache_scope import scoped
from actors.engine.frontend.costs import charge


def _charge(caller: Caller, size: int) -> None:
    """Preprocessing makes about one more copy."""
    charge(caller, 2 * size, "its media")
    caller.media_bytes += 2 * size


class _Charged:
    """One of vLLM's budgets for a single request, which also charges the gateway's.

    Relies on vLLM calling `charge` before it decodes an image, and for each piece of a download.
    """

    def __init__(self, budget: Any, caller: Caller) -> None:
        self._budget = budget
        self._caller = caller

    def charge(self, size: int) -> None:
        self._budget.charge(size)
        _charge(self._caller, size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._budget, name)


class _Connection(HTTPConnection):
    def __init__(self, allowed_hosts: Sequence[str]) -> None:
        super().__init__()
        self._allowed_hosts = allowed_hosts
        self._session: aiohttp.ClientSession | None = None

    def check(self, host: str | None) -> None:
        if host not in self._allowed_hosts:
            raise VLLMValidationError(
                f"Media cannot be fetched from {host!r}. Send it as a data: URL, or start "
                "Paceline with that host in --allowed-media-domains."
            )

    # Relies on vLLM fetching media only through these two clients. Pooling routes use the first.
    def get_sync_client(self) -> requests.Session:
        check = self.check

        class Session(requests.Session):
            def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
                check(parse_url(request.url or "").host)
                return super().send(request, **options)

        return Session()

    async def get_async_client(self) -> aiohttp.ClientSession:
        async def check_each_hop(
            request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
        ) -> aiohttp.ClientResponse:
            self.check(request.url.host)
            return await send(request)

        if self._session is None:
            # A cookie that one tenant's URL was given must not go out with another's.
            self._session = aiohttp.ClientSession(
                trust_env=True, middlewares=[check_each_hop], cookie_jar=aiohttp.DummyCookieJar()
            )
        return self._session


def restrict_fetching() -> None:
    """vLLM's own default is to fetch from anywhere, and it never checks where a redirect leads."""
    connection_for = functools.cache(_Connection)

    # This takes the place of the connector that vLLM would load. Setting the variable instead would
    # silently do nothing once vLLM has cached its environment.
    @MEDIA_CONNECTOR_REGISTRY.register(envs.VLLM_MEDIA_CONNECTOR)
    class Connector(MediaConnector):
        def __init__(self, **options: Any) -> None:
            self._caller = CALLER.get()
            for name in "decoded_budget", "download_budget":
                if options.get(name) is not None:
                    options[name] = _Charged(options[name], self._caller)
            # vLLM passes the hosts of the model that the request is for.
            hosts = tuple(options.get("allowed_media_domains") or ())
            super().__init__(connection=connection_for(hosts), **options)

        def load_from_url(self, *arguments: Any, **options: Any) -> Any:
            return self._charged(super().load_from_url(*arguments, **options))

        async def load_from_url_async(self, *arguments: Any, **options: Any) -> Any:
            return self._charged(await super().load_from_url_async(*arguments, **options))

        def _charged(self, loaded: Any) -> Any:
            # A video's or a sound's size is known only now. Each comes as (array, details).
            if isinstance(media := getattr(loaded, "media", loaded), tuple):
                _charge(self._caller, media[0].nbytes)
            return loaded

        # Relies on this naming each file of the cache that VLLM_MEDIA_CACHE turns on.
        def _media_cache_path(self, url: str) -> Path:
            path: Path = super()._media_cache_path(scoped(self._caller, url))
            return path

        # Relies on vLLM calling this before it fetches an http(s) URL.
        def _assert_url_in_allowed_media_domains(self, url_spec: Any) -> None:
            self.connection.check(url_spec.hostname)
