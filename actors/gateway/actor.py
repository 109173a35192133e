"""The gateway actor: Serve's ingress, which puts the parts together and routes their messages."""

import asyncio
import logging
import os
from pathlib import Path
from typing import Any

import msgspec
from prometheus_client import Gauge
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from actors.api.caller import CALLER
from actors.api.garbage import Collector
from actors.api.listener import is_loopback
from actors.api.memory import MemoryBudget
from actors.common import metrics
from actors.common.background import Background
from actors.common.heap import lasting_objects
from actors.common.live import LiveSettings
from actors.common.messages import Message, Topic
from actors.common.ray_compat import prepare_replica
from actors.common.replica import own_address
from actors.config.settings import GatewaySettings, Timeouts
from actors.gateway.http import HttpApp
from actors.gateway.key_files import KeyFiles
from actors.gateway.outcomes import Outcomes
from actors.gateway.pages import Pages
from actors.gateway.request_log import RequestLog
from actors.links.link import Endpoint, Link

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
        workers: dict[str, list[DeploymentHandle]],
    ) -> None:
        """`workers` has each model's groups. Serve deploys them, and stops them after gateways."""
        prepare_replica()
        keys = KeyFiles(
            settings.api_keys,
            settings.api_keys_file,
            settings.cache_scope,
            settings.metrics_key_env,
        )
        keyring = keys.keyring
        if not keyring.locked and (settings.port is None or not is_loopback(settings.host)):
            logger.warning("No API key is set: anyone who can reach this cluster can use it.")

        # Here, so that whoever only builds the Serve application need not import vLLM.
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.pop("VLLM_API_KEY", None)  # `HttpApp` checks it, for every route.
        with lasting_objects():
            from actors.gateway.loading import Models
            from actors.gateway.model import Shared

        memory = MemoryBudget(settings.limits.memory_bytes)
        with lasting_objects():
            self._models = models = Models(settings, memory, workers)

        self._background = background = Background()
        self._endpoint = Endpoint(self, own_address(), timeouts.link_s, background)
        outcomes = Outcomes()
        Gauge(
            "paceline_gateway_memory_ratio",
            "Share of the memory budget in use.",
            registry=outcomes.registry,
        ).set_function(lambda: memory.used_bytes / memory.total_bytes)
        self._log = None
        if settings.request_log is not None:
            self._log = RequestLog(Path(settings.request_log), outcomes.registry)
            background.start("request log", self._log.run())
        sinks = [self._log.add] if self._log else []
        shared = Shared(
            self._endpoint, admission, background, timeouts.failover_s, keyring.tenants, sinks
        )
        with lasting_objects():
            await models.start(shared, outcomes)
        keyring.class_names = models.class_names
        background.start("garbage collection", Collector(memory).run())
        background.start("retry of models", models.retry())
        background.start("watch on keys", keys.follow(models.expect_tenants))

        self._pages = Pages(models, keyring, outcomes, self._endpoint.address)
        pages, checks = self._pages.by_path(), (keyring, settings.limits, memory, outcomes)
        api = models.served[0].api
        self._http = api.front(
            lambda vllm: HttpApp(vllm, models.catalog, pages, *checks), self._cards
        )
        await models.await_takeover()
        self._listener = api.listen(
            self._http, settings.host, settings.port, timeouts.gateway_drain_s
        )
        self._notice_s = timeouts.notice_s
        self._draining: asyncio.Task[None] | None = None
        if self._listener is not None and timeouts.notice_s:
            self._listener.limit_age_of_connections()
            # Once this returns, Serve may stop an old gateway, and KubeRay leave an old cluster.
            await asyncio.sleep(timeouts.notice_s)

    async def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._http

    async def reconfigure(self, user_config: dict[str, Any]) -> None:
        """Serve calls this at start-up, and again whenever one of the `LiveSettings` changes."""
        await self._models.configure(msgspec.convert(user_config, LiveSettings))

    async def check_health(self) -> None:
        self._background.check()
        if self._listener is not None and self._listener.died:
            raise RuntimeError("The gateway no longer listens on its port. The log says why.")
        if any(model.api.broken for model in self._models.served):
            raise RuntimeError("The gateway can no longer deliver output. The log says why.")
        if not all(model.helper.spawner.alive for model in self._models.served):
            raise RuntimeError("The gateway can no longer start its process for heavy requests.")

    async def drain(self, wait_s: float | None = None) -> bool:
        """Closes the port, once, and gives whether the open requests have ended within `wait_s`."""
        self._draining = self._draining or asyncio.create_task(self._finish_requests())
        await asyncio.wait([self._draining], timeout=wait_s)
        if self._draining.done():
            self._draining.result()
        return self._draining.done()

    async def _finish_requests(self) -> None:
        if self._listener is not None:
            self._pages.stopping = True
            await asyncio.sleep(self._notice_s)
            self._models.catalog.is_closing = True
            await self._listener.close()
        if self._log is not None:
            await self._log.flush()

    async def __del__(self) -> None:
        if hasattr(self, "_draining") and not self._endpoint.closed:
            await self.drain()
            self._background.stop()
            await self._endpoint.close()

    def receive(self, link: Link, message: Message) -> None:
        for model in self._models.served:
            if model.streams.owns(link):
                model.receive(link, message)

    def lost(self, link: Link) -> None:
        for model in self._models.served:
            model.streams.lost(link)

    async def answer(self, topic: Topic) -> bytes:
        """Another gateway may ask while this one is still starting its models."""
        return self._pages.own_metrics() if hasattr(self, "_pages") else metrics.pack([])

    async def cluster_if_ready(self) -> bytes | None:
        """For `paceline serve`, which may lack the certificate that the port asks of clients."""
        if (status := await self._pages.status()) is None:
            return None
        unusable = any(replica["state"] == "unusable" for replica in status["replicas"])
        ready = unusable or all(model.can_serve for model in self._models.served)
        return msgspec.json.encode(status) if ready else None

    async def _cards(self) -> list[dict[str, Any]]:
        cards = [card for model in self._models.served for card in await model.api.cards()]
        return self._models.catalog.listed(cards, CALLER.get())
