"""The pages that a gateway answers itself: its probes, `/cluster` and `/metrics`."""

import asyncio
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from prometheus_client.core import GaugeMetricFamily, Metric
from starlette.responses import Response

from actors.api.errors import ApiError
from actors.common import metrics
from actors.common.ray_compat import name_of
from actors.gateway.access import Keyring
from actors.gateway.http import Page
from actors.gateway.outcomes import Outcomes

if TYPE_CHECKING:
    from actors.gateway.loading import Models

MOST_KEY_FAULTS_SHOWN = 20


class Pages:
    """No page names a tenant, or its key, to a sender that the keyring does not let see it."""

    def __init__(
        self, models: "Models", keyring: Keyring, outcomes: Outcomes, address: str
    ) -> None:
        self.stopping = False
        self._models = models
        self._keyring = keyring
        self._outcomes = outcomes
        self._address = address

    def by_path(self) -> dict[str, Page]:
        pages: dict[str, Page] = dict.fromkeys(("/health", "/ping"), self._health)
        return pages | {"/ready": self._ready, "/metrics": self._metrics, "/cluster": self._cluster}

    async def status(self) -> dict[str, Any] | None:
        """Admission's picture of the cluster, or None while it does not answer."""
        link = self._models.served[0].streams.admission.link
        answer = await link.ask("status") if link else None
        return msgspec.json.decode(answer) if answer else None

    def own_metrics(self) -> bytes:
        families = []
        for model in self._models.served:
            terms = model.settings.terms
            labels = {"model": terms.name} if terms.labelled else {}
            families += metrics.labelled(model.collect(), **labels)
        refused = len(self._keyring.faults())
        families += [
            self._availability(),
            GaugeMetricFamily("paceline_refused_keys", "Faults in the list of keys.", refused),
        ]
        if self._models.configured[0].terms.labelled:
            families += self._outcomes.collect_for_no_model()
        return metrics.pack(families, gateway=name_of(self._address))

    def _availability(self) -> Metric:
        """Admission cannot tell a model that sleeps from one that is down, nor see a broken one."""
        gauge = GaugeMetricFamily("paceline_model_available", "1 if it has or can wake a replica.")
        served = [model.settings.terms for model in self._models.served if model.can_serve]
        for terms in (own.terms for own in self._models.configured):
            labels = {"model": terms.name} if terms.labelled else {}
            gauge.add_sample(gauge.name, labels, float(terms in served))
        return gauge

    async def _health(self, _headers: Mapping[str, str]) -> Response:
        if self.stopping:
            raise ApiError(503, "This gateway is stopping.")
        if not any(model.can_serve for model in self._models.served):
            raise ApiError(503, "No replica is ready.")
        return Response()

    async def _ready(self, headers: Mapping[str, str]) -> Response:
        """With no replica anywhere, a gateway is still wanted: to say so, and for its metrics."""
        if not self.stopping and any(model.has_no_replica for model in self._models.served):
            return Response()
        return await self._health(headers)

    async def _cluster(self, headers: Mapping[str, str]) -> Response:
        if (status := await self.status()) is None:
            raise ApiError(503, "The admission actor is not answering.", retry_after_s=1)
        faults = self._keyring.faults()[:MOST_KEY_FAULTS_SHOWN]
        if self._keyring.visible_tenants(headers) is not None:
            faults = [fault._replace(label=None) for fault in faults]
        status["refused_keys"] = list(map(str, faults))
        return Response(msgspec.json.encode(status), media_type="application/json")

    async def _metrics(self, headers: Mapping[str, str]) -> Response:
        first = self._models.served[0]
        peers = first.streams.peers
        others = [address for address in peers.everyone if address != self._address]
        links = [first.streams.admission.link, *map(peers.link, others)]
        theirs = await asyncio.gather(*(link.ask("metrics") for link in links if link is not None))
        parts = [self.own_metrics(), *filter(None, theirs)]
        hidden, tenants = first.api.hidden_metrics, self._keyring.visible_tenants(headers)
        page = await asyncio.to_thread(lambda: metrics.Page(parts, hidden, tenants).render())
        return Response(page, media_type=CONTENT_TYPE_LATEST)
