"""The gateway actor: Serve's ingress, which puts the parts together and routes their messages."""

import asyncio
import logging
import os
from pathlib import Path

from prometheus_client import CONTENT_TYPE_LATEST
from ray.serve.handle import DeploymentHandle
from starlette.responses import Response
from starlette.types import ASGIApp

from actors import metrics
from actors.background import Background
from actors.gateway.access import Keyring, configured_keys
from actors.gateway.accounts import Accounts
from actors.gateway.errors import ApiError
from actors.gateway.http import HttpApp
from actors.gateway.listener import is_loopback
from actors.gateway.memory import MemoryBudget
from actors.gateway.outcomes import Outcomes
from actors.gateway.request_log import RequestLog
from actors.gateway.streams import Streams
from actors.heap import lasting_objects
from actors.links.link import Endpoint, Link
from actors.messages import (
    Message,
    Output,
    Roster,
    Topic,
)
from actors.ray_compat import name_of, prepare_replica
from actors.replica import own_address
from actors.settings import GatewaySettings, StartupError, Timeouts

logger = logging.getLogger("ray.serve")

# gRPC's own handlers would hang the forks that `spawner.py` makes. Relies on Serve importing this
# module before it starts a replica's gRPC server, which is when gRPC reads the variable.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"


class GatewayActor:
    async def __init__(  # type: ignore[misc]
        self,
        settings: GatewaySettings,
        timeouts: Timeouts,
        admission: DeploymentHandle,
        _workers: list[DeploymentHandle],
    ) -> None:
        """`_workers` only makes Serve deploy them, and stop them after the gateways."""
        prepare_replica()
        keys = configured_keys(settings.api_keys)
        keyring = Keyring(keys)
        if not keys and (settings.port is None or not is_loopback(settings.host)):
            logger.warning("No API key is set: anyone who can reach this cluster can use it.")

        # Here, so that whoever only builds the Serve application need not import vLLM.
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.pop("VLLM_API_KEY", None)  # The door checks it, for every route.
        with lasting_objects():
            from actors.engine.frontend.api import ApiServer
            from actors.engine.frontend.client import RemoteCore
            from actors.engine.frontend.helper.relay import Helper

        limits, memory = settings.limits, MemoryBudget(settings.limits.memory_bytes)
        with lasting_objects():
            try:
                self._api = ApiServer(
                    settings.model, settings.vllm_args, limits, memory.total_bytes
                )
            except (OSError, ValueError) as error:
                raise StartupError(str(error)) from error
        self._helper = Helper(self._api, memory)
        self._background = Background()
        self._background.start("return of freed memory", memory.return_freed_memory())
        self._endpoint = Endpoint(self, own_address(), timeouts.link_s, self._background)
        self._outcomes = Outcomes()
        self._outcomes.memory.set_function(lambda: memory.used_bytes / memory.total_bytes)
        self._targets = settings.targets
        self._streams = Streams(
            self._endpoint,
            admission,
            self._background,
            self._api.model,
            self._outcomes,
            fail=lambda generation_id, error: self._core.fail(generation_id, error),
            failover_s=timeouts.failover_s,
        )
        self._helper.attach(self._streams)
        self._core = RemoteCore(self._streams, self._helper.take_outputs)
        pages = dict.fromkeys(("/health", "/ping"), self._health)
        pages |= {"/metrics": self._metrics, "/cluster": self._cluster}
        registry, sinks, self._log = self._outcomes.registry, [*self._api.sinks], None
        if settings.request_log is not None:
            self._log = RequestLog(Path(settings.request_log), registry)
            self._background.start("request log", self._log.run())
            sinks.append(self._log.add)
        accounts = Accounts(self._api.model_name, keyring.tenants, registry, sinks)

        def door(vllm: ASGIApp) -> ASGIApp:
            checks = keyring, limits, memory
            return HttpApp(
                vllm, self._helper, pages, *checks, self._outcomes, accounts, lambda: self._targets
            )

        with lasting_objects():
            self._http = await self._api.start(self._core, self._streams, door)
        self._listener = self._api.listen(
            self._http, settings.host, settings.port, timeouts.gateway_drain_s
        )
        self._notice_s = timeouts.notice_s
        self._stopping = False

    async def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._http

    async def check_health(self) -> None:
        self._background.check()
        if self._listener is not None and self._listener.died:
            raise RuntimeError("The gateway no longer listens on its port. The log says why.")
        if self._api.broken:
            raise RuntimeError("The gateway can no longer deliver output. The log says why.")
        if not self._helper.spawner.alive:
            raise RuntimeError("The gateway can no longer start its process for heavy requests.")

    async def drain(self) -> None:
        if self._listener is not None:
            self._stopping = True
            await asyncio.sleep(self._notice_s)
            await self._listener.close()
        if self._log is not None:
            await self._log.flush()

    async def __del__(self) -> None:
        if hasattr(self, "_stopping") and not self._endpoint.closed:
            await self.drain()
            self._background.stop()
            await self._endpoint.close()

    def receive(self, link: Link, message: Message) -> None:
        if isinstance(message, Output):
            self._core.accept(message.payload, self._streams)
        self._streams.receive(link, message)
        if isinstance(message, Roster):
            self._targets = message.targets or self._targets
            self._outcomes.expect(self._targets)
            if engines := [worker.engine for worker in self._streams.peers.workers.values()]:
                self._api.follow(engines)
                self._helper.follow(engines)

    def lost(self, link: Link) -> None:
        self._streams.lost(link)

    async def answer(self, topic: Topic) -> bytes:
        families = [*self._outcomes.registry.collect(), *self._api.collect(self._streams.waiting)]
        return metrics.pack(families, gateway=name_of(self._endpoint.address))

    async def cluster_if_ready(self) -> bytes | None:
        """For `paceline serve`, which may lack the certificate that the port asks of clients."""
        try:
            await self._health()
            return bytes((await self._cluster()).body)
        except ApiError:
            return None

    async def _health(self) -> Response:
        if self._stopping:
            raise ApiError(503, "This gateway is stopping.")
        if self._api.broken or not self._streams.can_serve:
            raise ApiError(503, "No replica is ready.")
        return Response()

    async def _cluster(self) -> Response:
        link = self._streams.admission.link
        if link is None or (status := await link.ask("status")) is None:
            raise ApiError(503, "The admission actor is not answering.", retry_after_s=1)
        return Response(status, media_type="application/json")

    async def _metrics(self) -> Response:
        peers = self._streams.peers
        others = [address for address in peers.everyone if address != self._endpoint.address]
        links = [self._streams.admission.link, *map(peers.link, others)]
        parts = await asyncio.gather(
            self.answer("metrics"), *(link.ask("metrics") for link in links if link is not None)
        )
        hidden = self._api.hidden_metrics
        page = await asyncio.to_thread(lambda: metrics.Page(filter(None, parts), hidden).render())
        return Response(page, media_type=CONTENT_TYPE_LATEST)
