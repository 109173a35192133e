"""Lets a gateway fetch media only from the hosts that the operator has named."""

from collections.abc import Sequence
from typing import Any

import aiohttp
from vllm import envs
from vllm.connections import HTTPConnection
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY, MediaConnector


def restrict_fetching(allowed_hosts: Sequence[str]) -> None:
    """vLLM's own default is to fetch from anywhere, and it never checks where a redirect leads."""

    def check(host: str | None) -> None:
        if host not in allowed_hosts:
            raise VLLMValidationError(
                f"Media cannot be fetched from {host!r}. Send it as a data: URL, or start "
                "Paceline with that host in --allowed-media-domains."
            )

    async def check_each_hop(
        request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        check(request.url.host)
        return await send(request)

    class Connection(HTTPConnection):
        _session: aiohttp.ClientSession | None = None

        # Relies on the API server fetching media only through this async client.
        async def get_async_client(self) -> aiohttp.ClientSession:
            if self._session is None:
                self._session = aiohttp.ClientSession(trust_env=True, middlewares=[check_each_hop])
            return self._session

    connection = Connection()

    # This takes the place of the connector that vLLM would load. Setting the variable instead would
    # silently do nothing once vLLM has cached its environment.
    @MEDIA_CONNECTOR_REGISTRY.register(envs.VLLM_MEDIA_CONNECTOR)
    class Connector(MediaConnector):
        def __init__(self, **options: Any) -> None:
            super().__init__(connection=connection, **options)

        # Relies on vLLM calling this before it fetches an http(s) URL.
        def _assert_url_in_allowed_media_domains(self, url_spec: Any) -> None:
            check(url_spec.hostname)
