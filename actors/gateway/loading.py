"""Loads a gateway's models, and tries again those that could not be loaded."""

import asyncio
import logging
from collections.abc import Mapping, Sequence

import msgspec
from prometheus_client import CollectorRegistry
from ray.serve.handle import DeploymentHandle

from actors.api.memory import MemoryBudget
from actors.common.live import LiveSettings
from actors.config.deployments import is_group_of
from actors.config.settings import GatewaySettings, ModelSettings, StartupError
from actors.gateway.accounts import Accounts
from actors.gateway.catalog import Catalog
from actors.gateway.model import ServedModel, Shared, spare_spawner
from actors.gateway.outcomes import Outcomes

logger = logging.getLogger("ray.serve")

# A model that could not be loaded is tried again this often.
RETRY_S = 60
TAKEOVER_POLL_S = 0.5
# Serve restarts admission well within this time. A gateway can serve without it.
ADMISSION_PATIENCE_S = 30


class Models:
    """Holds each configured model: in `served`, or among the catalog's broken ones."""

    def __init__(
        self,
        settings: GatewaySettings,
        memory: MemoryBudget,
        workers: Mapping[str, Sequence[DeploymentHandle]],
    ) -> None:
        """It copies the process, so call it before the gateway has a link or a tokenizer."""
        self.configured = settings.models
        self.served: list[ServedModel] = []
        self.catalog = Catalog()
        self._settings, self._memory, self._workers = settings, memory, workers
        self._live = settings.live
        self.catalog.aliases = settings.live.aliases
        # A serving gateway has threads that would not survive a fork. So each model that may have
        # to be tried again gets its copy now. A lone model that fails stops the gateway instead.
        retried = settings.models if len(settings.models) > 1 else []
        self._spares = {own.terms.name: spare_spawner(own, settings, memory) for own in retried}
        self._prepared = []
        for own in settings.models:
            try:
                self._prepared.append(ServedModel(own, settings, memory))
            except Exception as error:
                self._broke(own, error)
        self._require(self._prepared)

    async def start(self, shared: Shared, outcomes: Outcomes) -> None:
        self._shared, self._outcomes = shared, outcomes
        self.catalog.unmatched = Accounts("", (), CollectorRegistry(), shared.sinks)
        if self.configured[0].terms.labelled:
            self.catalog.is_coming = self._is_coming
        while self._prepared:
            model = self._prepared.pop(0)
            try:
                await self._start(model)
            except Exception as error:
                model.helper.spawner.close()
                self._broke(model.settings, error)
            else:
                await self._serve(model)
                if spare := self._spares.pop(model.settings.terms.name, None):
                    spare.close()
        self._require(self.served)

    async def retry(self) -> None:
        while True:
            await asyncio.sleep(RETRY_S)
            for own in [m for m in self.configured if m.terms.name in self.catalog.broken]:
                parts = own, self._settings, self._memory, self._spares[own.terms.name]
                try:
                    model = await asyncio.to_thread(ServedModel, *parts)
                    await self._start(model)
                except Exception as error:
                    self._broke(own, error)
                else:
                    await self._serve(model)

    async def configure(self, live: LiveSettings) -> None:
        self._live = live
        for model in self.served:
            await model.configure(live)
        self.catalog.aliases = live.aliases

    async def await_takeover(self) -> None:
        """Waits for as long as the gateways that this one replaces can serve better than it can."""
        is_named = self.configured[0].terms.labelled
        while True:
            weights: dict[str, str | None] = dict.fromkeys(self.catalog.broken)
            weights |= {model.settings.terms.name: model.api.model for model in self.served}
            try:
                async with asyncio.timeout(ADMISSION_PATIENCE_S):
                    awaited = await self._shared.admission.served_better.remote(weights, is_named)
            except Exception as error:
                logger.warning("Admission did not answer (%s).", type(error).__name__)
                return
            if broken := self.catalog.broken.keys() & awaited:
                name = broken.pop()
                raise StartupError(f"{name} cannot be loaded: {self.catalog.broken[name]}")
            if not awaited:
                return
            await asyncio.sleep(TAKEOVER_POLL_S)

    async def _is_coming(self, name: str) -> bool:
        link = self.served[0].streams.admission.link
        groups = msgspec.json.decode((link and await link.ask("groups")) or b"[]")
        return any(is_group_of(group, name) for group in groups)

    def expect_tenants(self, tenants: list[str]) -> None:
        for model in self.served:
            model.destination.accounts.expect(tenants)

    def class_names(self) -> list[str]:
        """As admission last announced them, which it does alike for every model."""
        return list(self.served[0].destination.targets().class_names)

    def _require(self, models: Sequence[ServedModel]) -> None:
        if not models:
            raise StartupError(next(iter(self.catalog.broken.values())))

    async def _start(self, model: ServedModel) -> None:
        terms = model.settings.terms
        outcomes = Outcomes() if terms.labelled else self._outcomes
        await model.start(self._shared, outcomes, *self._workers[terms.name])

    async def _serve(self, model: ServedModel) -> None:
        name = model.settings.terms.name
        self.served.append(model)
        self.catalog.destinations.append(model.destination)
        self.catalog.broken.pop(name, None)
        model.join()
        await model.configure(self._live)

    def _broke(self, own: ModelSettings, error: Exception) -> None:
        if self.catalog.broken.get(own.terms.name) != str(error):
            logger.error("The model %s cannot be loaded.", own.terms.name, exc_info=error)
        self.catalog.broken[own.terms.name] = str(error)
