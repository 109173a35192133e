"""All that a gateway has for one model: its routes, its streams, its adapters and its accounts."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_client.core import Metric
from ray.serve.handle import DeploymentHandle

from actors.api.memory import MemoryBudget
from actors.api.record import Sink
from actors.common.background import Background
from actors.common.live import LiveModel, LiveSettings
from actors.common.messages import Configured, Message, Output, Roster
from actors.config.deployments import SPEAKERS
from actors.config.settings import GatewaySettings, ModelSettings
from actors.engine import arguments
from actors.engine.adapter_check import AdapterCheck
from actors.engine.fingerprint import fingerprint
from actors.engine.frontend.api import ApiServer
from actors.engine.frontend.config import gateway_config
from actors.engine.frontend.helper import process
from actors.engine.frontend.helper.relay import Helper
from actors.engine.frontend.helper.spawner import Spawner
from actors.engine.frontend.lengths import gateway_flags, groups_of
from actors.engine.frontend.remote_core import RemoteCore
from actors.engine.tasks import tasks_of
from actors.gateway.accounts import Accounts
from actors.gateway.adapters import AdapterList
from actors.gateway.catalog import Destination
from actors.gateway.outcomes import Outcomes
from actors.gateway.streams import Streams
from actors.gateway.waking import wake_when_needed
from actors.links.link import Endpoint, Link

# An adapter's folder is looked at this often, for new contents or for one that was missing.
ADAPTER_POLL_S = 10


@dataclass(frozen=True)
class Shared:
    """What a gateway's models have in common."""

    endpoint: Endpoint
    admission: DeploymentHandle
    background: Background
    failover_s: float
    tenants: Sequence[str]
    sinks: Sequence[Sink]


class ServedModel:
    def __init__(
        self,
        own: ModelSettings,
        gateway: GatewaySettings,
        memory: MemoryBudget,
        spawner: Spawner | None = None,
    ) -> None:
        """Reads the model's configuration. With no `spawner`, it copies the process for one."""
        self.settings = own
        self.api = _api(own, gateway, memory)
        self._adapters = AdapterList(AdapterCheck(own.model, own.vllm_args, own.lora_groups))
        self.helper = Helper(self.api, memory, spawner)
        self._targets = gateway.targets
        self._model_names = [*self.api.names, *(model.terms.name for model in gateway.models)]
        self._live = gateway.live
        self._told: tuple[Link | None, Configured] | None = None
        self._refreshing = asyncio.Lock()

    async def start(self, shared: Shared, outcomes: Outcomes, *workers: DeploymentHandle) -> None:
        """`workers` are its groups, in the order of its settings, and then any speakers."""
        self.outcomes = outcomes
        self.streams = Streams(
            *(shared.endpoint, shared.admission, self.api.model, outcomes),
            fail=lambda generation_id, error: self._core.fail(generation_id, error),
            failover_s=shared.failover_s,
            terms=self.settings.terms,
            pooling=self.api.pools,
            groups=groups_of(self.settings),
        )
        self.helper.attach(self.streams)
        self._core = RemoteCore(self.streams, self._take_outputs)
        sinks = [*self.api.sinks, *shared.sinks]
        self.destination = Destination(
            names=self.api.names,
            tasks=self.api.tasks,
            app=await self.api.start(self._core, self.streams),
            helper=self.helper,
            accounts=Accounts(self.api.names[0], shared.tenants, outcomes.registry, sinks),
            targets=lambda: self._targets,
            voices=self.api.voices,
            count_request=self.streams.request_counts.count,
            has_started=False,
        )
        if self.api.voices:
            self.streams.speech.speeches.silent_tokens = self.api.silent_tokens()
        self._background = shared.background
        names = [*(group.name for group in self.settings.groups), SPEAKERS]
        self._groups = dict(zip(names, workers, strict=False))

    def join(self) -> None:
        """Call it once `start` has succeeded, and the gateway passes it its links' messages."""
        self.streams.begin(self._background)
        waking = wake_when_needed(self._groups, self.streams.groups_to_wake)
        self._background.start("waking of workers", waking)
        self._background.start("watch on adapters", self._watch_adapters())

    @property
    def can_serve(self) -> bool:
        asleep = self.streams.groups.all_may_sleep and self.streams.admission.link is not None
        return not self.api.broken and (self.streams.can_serve or asleep)

    @property
    def has_no_replica(self) -> bool:
        """By admission's word, so not merely because this gateway is cut off."""
        return self.streams.admission.link is not None and not self.streams.peers.workers

    def receive(self, link: Link, message: Message) -> None:
        if isinstance(message, Output):
            self._core.accept(message.payload, self.streams)
        self.streams.receive(link, message)
        if isinstance(message, Roster):
            self._targets = message.targets or self._targets
            self.outcomes.expect(self._targets)
            self.destination.known_elsewhere = frozenset(message.names)
            self.destination.has_started |= bool(self.streams.peers.workers) or self.can_serve
            self._tell_admission()
            if engines := self.streams.engines:
                self.api.follow(engines)
                self.helper.follow(engines)

    def collect(self) -> Iterator[Metric]:
        yield from self.outcomes.registry.collect()
        yield from self.api.collect(self.streams.waiting)
        yield self._adapters.gauge()

    async def configure(self, live: LiveSettings) -> None:
        self._live = live
        self._adapters.configure(self._own.adapters)
        self.streams.groups.let_sleep(self._own.may_sleep)
        self._tell_admission()
        await self._refresh_adapters()

    @property
    def _own(self) -> LiveModel:
        return self._live.models.get(self.settings.terms.name, LiveModel())

    async def _refresh_adapters(self) -> None:
        """An adapter that cannot be used is left out, and its requests are told why."""
        async with self._refreshing:
            self.api.set_adapters(await self._adapters.refresh())
            self.helper.follow([])
            self.destination.adapters = self._adapters.faults

    def _tell_admission(self) -> None:
        """It passes the names on, so that during an update no gateway denies that they exist."""
        admission = self.streams.admission
        names = [*self._model_names, *self._adapters.sources, *self._live.aliases]
        configured = Configured(names, self._own, self._live.classes)
        if self._told != (admission.link, configured):
            self._told = admission.link, configured
            admission.send(configured)

    def _take_outputs(self, step: Any) -> None:
        if self._adapters.faults:
            for output in step.outputs:
                if output.error is not None:
                    self._adapters.note_error(getattr(output.error, "message", ""))
        self.helper.take_outputs(step)

    async def _watch_adapters(self) -> None:
        while True:
            await asyncio.sleep(ADAPTER_POLL_S)
            if self._adapters.faults:
                await self._refresh_adapters()


def spare_spawner(own: ModelSettings, gateway: GatewaySettings, memory: MemoryBudget) -> Spawner:
    """For a model that may load only later. Each of its helpers reads the configuration itself."""
    return Spawner(lambda link: process.main(_api(own, gateway, memory), memory, link))


def _api(own: ModelSettings, gateway: GatewaySettings, memory: MemoryBudget) -> ApiServer:
    # The models share the room that there is for caches of media.
    cache_bytes = memory.total_bytes // len(gateway.models)
    return ApiServer(own.model, gateway_flags(own), gateway.limits, cache_bytes, own.speech)


def is_loadable(own: ModelSettings) -> bool:
    try:
        parsed = arguments.parse(own.model, own.vllm_args)
        tasks_of(gateway_config(parsed).model_config)
        fingerprint(parsed)  # It is remembered, so the event loop need not read the weights.
    except Exception:
        return False
    return True
