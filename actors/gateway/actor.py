"""The gateway actor: Serve's ingress, which puts the parts together and routes their messages."""

import asyncio
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prometheus_client import CONTENT_TYPE_LATEST, Gauge
from prometheus_client.core import GaugeMetricFamily, Metric
from ray.serve.handle import DeploymentHandle
from starlette.responses import Response
from starlette.types import ASGIApp

from actors import metrics
from actors.background import Background
from actors.gateway.catalog import Catalog
from actors.gateway.errors import ApiError
from actors.gateway.garbage import Collector
from actors.gateway.http import HttpApp
from actors.gateway.key_files import KeyFiles
from actors.gateway.listener import is_loopback
from actors.gateway.memory import MemoryBudget
from actors.gateway.outcomes import Outcomes
from actors.gateway.request_log import RequestLog
from actors.heap import lasting_objects
from actors.links.link import Endpoint, Link
from actors.messages import Message, Topic
from actors.ray_compat import name_of, prepare_replica
from actors.replica import own_address
from actors.settings import GatewaySettings, ModelSettings, StartupError, Timeouts

if TYPE_CHECKING:
    from actors.gateway.model import ServedModel

logger = logging.getLogger("ray.serve")

# gRPC's own handlers would hang the forks that `spawner.py` makes. Relies on Serve importing this
# module before it starts a replica's gRPC server, which is when gRPC reads the variable.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"

# A model that could not be loaded is tried again this often.
RETRY_S = 60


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
        keys = KeyFiles(settings.api_keys, settings.api_keys_file, settings.cache_scope)
        keyring = keys.keyring
        if not keyring.locked and (settings.port is None or not is_loopback(settings.host)):
            logger.warning("No API key is set: anyone who can reach this cluster can use it.")

        # Here, so that whoever only builds the Serve application need not import vLLM.
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.pop("VLLM_API_KEY", None)  # `HttpApp` checks it, for every route.
        with lasting_objects():
            from actors.gateway.model import Shared

        self._settings, self._workers = settings, workers
        self._memory = memory = MemoryBudget(settings.limits.memory_bytes)
        self._catalog = Catalog()
        self._models: list[ServedModel] = []
        self._adapters: dict[str, dict[str, str]] = {}
        with lasting_objects():
            prepared = [model for own in settings.models if (model := self._prepare(own))]
        if not prepared:
            raise StartupError(next(iter(self._catalog.broken.values())))

        self._background = background = Background()
        self._endpoint = Endpoint(self, own_address(), timeouts.link_s, background)
        self._outcomes = Outcomes()
        Gauge(
            "paceline_gateway_memory_ratio",
            "Share of the memory budget in use.",
            registry=self._outcomes.registry,
        ).set_function(lambda: memory.used_bytes / memory.total_bytes)
        self._log = None
        if settings.request_log is not None:
            self._log = RequestLog(Path(settings.request_log), self._outcomes.registry)
            background.start("request log", self._log.run())
        sinks = [self._log.add] if self._log else []
        self._shared = Shared(
            self._endpoint, admission, background, timeouts.failover_s, keyring.tenants, sinks
        )
        with lasting_objects():
            for model in prepared:
                await self._start(model)
        if not self._models:
            raise StartupError(next(iter(self._catalog.broken.values())))
        background.start("garbage collection", Collector(memory).run())
        background.start("retry of models", self._retry_models())
        if keys.can_change:
            background.start("watch on keys", keys.follow(self._expect_tenants))

        pages = dict.fromkeys(("/health", "/ping"), self._health)
        pages |= {"/ready": self._ready, "/metrics": self._metrics, "/cluster": self._cluster}
        checks = keyring, settings.limits, memory, self._outcomes
        api = self._models[0].api
        self._http = api.front(
            lambda vllm: HttpApp(vllm, self._catalog, pages, *checks), self._cards
        )
        self._listener = api.listen(
            self._http, settings.host, settings.port, timeouts.gateway_drain_s
        )
        self._notice_s = timeouts.notice_s
        self._stopping = False
        self._draining: asyncio.Task[None] | None = None
        if self._listener is not None and timeouts.notice_s:
            self._listener.limit_age_of_connections()
            # Once this returns, Serve may stop an old gateway, and KubeRay leave an old cluster.
            await asyncio.sleep(timeouts.notice_s)

    def _expect_tenants(self, tenants: list[str]) -> None:
        for model in self._models:
            model.destination.accounts.expect(tenants)

    def _prepare(self, own: ModelSettings) -> "ServedModel | None":
        from actors.gateway.model import ServedModel

        try:
            return ServedModel(own, self._settings, self._memory)
        except Exception as error:
            self._broke(own, error)
            return None

    async def _start(self, model: "ServedModel") -> None:
        name, labelled = model.settings.terms.name, model.settings.terms.labelled
        try:
            outcomes = Outcomes() if labelled else self._outcomes
            await model.start(self._shared, outcomes, self._workers[name][0])
        except Exception as error:
            model.helper.spawner.close()
            self._broke(model.settings, error)
            return
        self._models.append(model)
        self._catalog.destinations.append(model.destination)
        self._catalog.broken.pop(name, None)
        model.join()
        await model.set_adapters(self._adapters.get(name, {}))

    def _broke(self, own: ModelSettings, error: Exception) -> None:
        logger.error("The model %s cannot be loaded.", own.terms.name, exc_info=error)
        self._catalog.broken[own.terms.name] = str(error)

    async def _retry_models(self) -> None:
        from actors.gateway.model import is_loadable

        while True:
            await asyncio.sleep(RETRY_S)
            for own in [m for m in self._settings.models if m.terms.name in self._catalog.broken]:
                # Its slow part, asking the Hub, is done on a thread, and cached for the next line.
                if await asyncio.to_thread(is_loadable, own) and (model := self._prepare(own)):
                    await self._start(model)

    async def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._http

    async def reconfigure(self, user_config: dict[str, Any]) -> None:
        """Serve calls this at start-up, and again whenever the adapters change."""
        self._adapters = user_config.get("adapters", {})
        for model in self._models:
            await model.set_adapters(self._adapters.get(model.settings.terms.name, {}))

    async def check_health(self) -> None:
        self._background.check()
        if self._listener is not None and self._listener.died:
            raise RuntimeError("The gateway no longer listens on its port. The log says why.")
        if any(model.api.broken for model in self._models):
            raise RuntimeError("The gateway can no longer deliver output. The log says why.")
        if not all(model.helper.spawner.alive for model in self._models):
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
        for model in self._models:
            if model.streams.owns(link):
                model.receive(link, message)

    def lost(self, link: Link) -> None:
        for model in self._models:
            model.streams.lost(link)

    async def answer(self, topic: Topic) -> bytes:
        families, terms = [], [model.settings.terms for model in self._models]
        for model, own in zip(self._models, terms, strict=True):
            labels = {"model": own.name} if own.labelled else {}
            families += metrics.labelled(model.collect(), **labels)
        families += self._availability()
        if terms[0].labelled:
            families += self._outcomes.collect_for_no_model()
        return metrics.pack(families, gateway=name_of(self._endpoint.address))

    def _availability(self) -> list[Metric]:
        """Admission cannot tell a model that sleeps from one that is down, nor see a broken one."""
        gauge = GaugeMetricFamily("paceline_model_available", "1 if it has or can wake a replica.")
        served = [model.settings.terms for model in self._models if model.can_serve]
        for terms in (own.terms for own in self._settings.models):
            labels = {"model": terms.name} if terms.labelled else {}
            gauge.add_sample(gauge.name, labels, float(terms in served))
        return [gauge]

    async def cluster_if_ready(self) -> bytes | None:
        """For `paceline serve`, which may lack the certificate that the port asks of clients."""
        link = self._models[0].streams.admission.link
        status = await link.ask("status") if link else None
        unusable = status is not None and b'"state":"unusable"' in status
        return status if unusable or all(model.can_serve for model in self._models) else None

    async def _cards(self) -> list[dict[str, Any]]:
        return [card for model in self._models for card in await model.api.cards()]

    async def _health(self, *_: object) -> Response:
        if self._stopping:
            raise ApiError(503, "This gateway is stopping.")
        if not any(model.can_serve for model in self._models):
            raise ApiError(503, "No replica is ready.")
        return Response()

    async def _ready(self, *_: object) -> Response:
        """With no replica anywhere, a gateway is still wanted: to say so, and for its metrics."""
        if not self._stopping and any(model.has_no_replica for model in self._models):
            return Response()
        return await self._health()

    async def _cluster(self, *_: object) -> Response:
        link = self._models[0].streams.admission.link
        if link is None or (status := await link.ask("status")) is None:
            raise ApiError(503, "The admission actor is not answering.", retry_after_s=1)
        return Response(status, media_type="application/json")

    async def _metrics(self, *_: object) -> Response:
        first = self._models[0]
        peers = first.streams.peers
        others = [address for address in peers.everyone if address != self._endpoint.address]
        links = [first.streams.admission.link, *map(peers.link, others)]
        parts = await asyncio.gather(
            self.answer("metrics"), *(link.ask("metrics") for link in links if link is not None)
        )
        hidden = first.api.hidden_metrics
        page = await asyncio.to_thread(lambda: metrics.Page(filter(None, parts), hidden).render())
        return Response(page, media_type=CONTENT_TYPE_LATEST)
