"""The gateway actor: Serve's ingress, which puts the parts together and routes their messages."""

import asyncio
import logging
import os

from prometheus_client import CONTENT_TYPE_LATEST
from ray.serve.handle import DeploymentHandle
from starlette.responses import Response
from starlette.types import ASGIApp

from actors import metrics
from actors.gateway.access import Keyring, configured_keys
from actors.gateway.caller import ApiError
from actors.gateway.http import HttpApp
from actors.gateway.listener import Listener, is_loopback
from actors.gateway.outcomes import Outcomes
from actors.gateway.peers import Peers
from actors.heap import lasting_objects
from actors.links.link import Endpoint, Link
from actors.messages import (
    GatewayJoined,
    Jittered,
    Leaving,
    Message,
    Output,
    Placed,
    Refused,
    Roster,
    Topic,
)
from actors.ray_compat import name_of, prepare_replica
from actors.replica import AdmissionLink, node_address, now_ms
from actors.settings import GatewaySettings, StartupError, Timeouts
from scheduler.gateway.jitter import JitterMeter

logger = logging.getLogger("ray.serve")

TICK_S = 0.1
TICKS_PER_ROUND = 10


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
            from actors.gateway.streams import Streams

        try:
            self._api = ApiServer(settings.model, settings.vllm_args)
        except (OSError, ValueError) as error:
            raise StartupError(str(error)) from error
        self._endpoint = Endpoint(self, timeouts.link_s)
        self._outcomes = Outcomes()
        self._jitter = JitterMeter()
        self._peers = Peers(self._endpoint, self._api.model)
        self._admission = AdmissionLink(self._endpoint, admission, self._join)
        self._streams = Streams(
            self._endpoint.address,
            self._admission,
            self._peers,
            self._outcomes,
            fail=self._fail,
            failover_s=timeouts.failover_s,
        )
        self._core = RemoteCore(self._streams)
        with lasting_objects():
            vllm = await self._api.start(self._core, self._streams)
        pages = {"/health": self._health, "/metrics": self._metrics, "/cluster": self._cluster}
        self._http = HttpApp(vllm, pages, keyring, settings.limits, self._outcomes)
        self._listener = None
        if settings.port is not None:
            self._listener = Listener(
                self._http, settings.host, settings.port, timeouts.gateway_drain_s
            )
        self._notice_s = timeouts.notice_s
        self._stopping = False
        self._ticker = asyncio.create_task(self._tick())

    async def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._http

    async def check_health(self) -> None:
        if self._api.broken or self._ticker.done():
            raise RuntimeError("The gateway can no longer deliver output. The log says why.")

    async def drain(self) -> None:
        if self._listener is not None:
            self._stopping = True
            await asyncio.sleep(self._notice_s)
            await self._listener.close()

    async def __del__(self) -> None:
        if hasattr(self, "_ticker") and not self._endpoint.closed:
            await self.drain()
            self._admission.close()
            await self._endpoint.close()

    def receive(self, link: Link, message: Message) -> None:
        match message:
            case Output(payload=payload, sent_ms=sent_ms):
                self._jitter.observe(link.peer, sent_ms, now_ms())
                self._core.accept(payload)
            case Placed():
                self._streams.placed(message)
            case Refused(refusal):
                self._streams.refused(refusal)
            case Leaving():
                self._streams.move(link, died=False)
            case Roster():
                self._peers.update(message)
                if workers := self._peers.workers.values():
                    self._api.limit_length(min(worker.engine.max_model_len for worker in workers))

    def lost(self, link: Link) -> None:
        self._peers.lost(link)
        self._jitter.forget(link.peer)
        self._streams.move(link, died=link.established)

    async def answer(self, topic: Topic) -> bytes:
        families = [*self._outcomes.registry.collect(), *self._api.collect()]
        return metrics.pack(families, gateway=name_of(self._endpoint.address))

    def _join(self) -> None:
        self._admission.send(GatewayJoined(self._endpoint.address, os.getpid(), node_address()))
        self._streams.resubmit()

    def _fail(self, job_id: str, error: ApiError) -> None:
        self._core.fail(job_id, error)

    async def _tick(self) -> None:
        while True:
            self._peers.connect()
            for _ in range(TICKS_PER_ROUND):
                await asyncio.sleep(TICK_S)
                self._streams.tick()
            if (peak_ms := self._jitter.take_peak_ms()) is not None:
                self._admission.send(Jittered(peak_ms))

    async def _health(self) -> Response:
        if self._stopping:
            raise ApiError(503, "This gateway is stopping.")
        if self._api.broken or not self._peers.reachable():
            raise ApiError(503, "No replica is ready.")
        return Response()

    async def _cluster(self) -> Response:
        link = self._admission.link
        if link is None or (status := await link.ask("status")) is None:
            raise ApiError(503, "The admission actor is not answering.", retry_after_s=1)
        return Response(status, media_type="application/json")

    async def _metrics(self) -> Response:
        others = [address for address in self._peers.everyone if address != self._endpoint.address]
        links = [self._admission.link, *map(self._peers.link, others)]
        parts = await asyncio.gather(
            self.answer("metrics"), *(link.ask("metrics") for link in links if link is not None)
        )
        page = await asyncio.to_thread(lambda: metrics.Page(filter(None, parts)).render())
        return Response(page, media_type=CONTENT_TYPE_LATEST)
