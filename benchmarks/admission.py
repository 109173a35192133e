"""Placements a second through the real admission actor, while 64 replicas report every 20 ms."""

import asyncio
import itertools
import random
import time
from collections import deque
from typing import Any

from actors.common.messages import (
    SPAN_TOKENS,
    EngineReady,
    GatewayJoined,
    Message,
    Placed,
    Reported,
    Submit,
    Topic,
    WorkerJoined,
)
from actors.config.settings import Timeouts
from benchmarks.harness import admission_core
from benchmarks.harness.results import Case, Results
from cluster.launch.private_ray import private_ray
from cluster.planning.profiles import H100, H100_STEP_TIME
from scheduler.admission.queue.bounds import QueueLimits
from scheduler.messages import PrefixChanges, Report, Ticket

REQUIRED_PER_S = 2000
REPLICAS = 64
GATEWAYS = 2
REPORT_EVERY_S = 0.02
TICKETS_OUTSTANDING = 256
PROMPT_TOKENS = 256
DECODES = 32
WARM_UP_S, MEASURE_S = 3, 15


class Load:
    """Plays every worker and gateway, each over a link of its own. Prompts are done on arrival."""

    async def run(self, admission: str) -> tuple[float, float]:
        from actors.common.background import Background
        from actors.common.replica import own_address
        from actors.links.link import Endpoint

        endpoint = Endpoint(self, own_address(), 60, Background(), remote=True)
        self._numbers = itertools.count()
        self._placements = self._reports = 0
        self._placed: dict[str, list[str]] = {f"worker-{n}": [] for n in range(REPLICAS)}
        self._keys: dict[str, list[int]] = {}
        engine = EngineReady(0, "", 131_072, "modelled", None, [])
        workers = {name: endpoint.connect(admission) for name in self._placed}
        for name, link in workers.items():
            link.send(WorkerJoined(name, "default", 0, "", engine))
        reporting = asyncio.create_task(self._report(workers))
        for number in range(GATEWAYS):
            link = endpoint.connect(admission)
            link.send(GatewayJoined(f"gateway-{number}", 0, ""))
            for _ in range(TICKETS_OUTSTANDING // GATEWAYS):
                link.send(self._ticket(f"gateway-{number}"))

        await asyncio.sleep(WARM_UP_S)
        self._placements, self._reports, started_s = 0, 0, time.monotonic()
        await asyncio.sleep(MEASURE_S)
        elapsed_s = time.monotonic() - started_s
        reporting.cancel()
        return self._placements / elapsed_s, self._reports / elapsed_s

    def receive(self, link: Any, message: Message) -> None:
        if isinstance(message, Placed):
            self._placements += 1
            self._placed[message.placement.replica_id].append(message.placement.ticket_id)
            link.send(self._ticket(message.placement.gateway))

    def lost(self, link: Any) -> None:
        raise RuntimeError("The admission actor closed a link.")

    async def answer(self, topic: Topic) -> bytes:
        raise RuntimeError(f"The admission actor never asks for {topic}.")

    def _ticket(self, gateway: str) -> Submit:
        name = str(next(self._numbers))
        own = [random.getrandbits(63) for _ in range(PROMPT_TOKENS // SPAN_TOKENS - 1)]
        self._keys[name] = keys = [random.randrange(16), *own]  # One of 16 system prompts first.
        return Submit(Ticket(name, gateway, PROMPT_TOKENS, 4096, prefix_keys=keys))

    async def _report(self, workers: dict[str, Any]) -> None:
        held: dict[str, deque[int]] = {name: deque() for name in workers}
        due_s = time.monotonic()
        for sequence in itertools.count(1):
            for name, link in workers.items():
                received, self._placed[name] = self._placed[name], []
                added = [key for ticket in received for key in self._keys.pop(ticket)]
                held[name] += added
                surplus = len(held[name]) - H100.kv_tokens // SPAN_TOKENS
                evicted = [held[name].popleft() for _ in range(surplus)]
                report = Report(
                    *(sequence, "", admission_core.BUSY.shape),
                    *(H100_STEP_TIME, 0.03, H100.total_blocks // 2),
                    running=DECODES,
                    decodes=DECODES,
                    context_tokens=DECODES * 1000,
                    received=received,
                    prefixes=PrefixChanges(added, evicted, whole=sequence == 1),
                )
                link.send(Reported(report))
                self._reports += 1
            due_s += REPORT_EVERY_S
            await asyncio.sleep(due_s - time.monotonic())


def run() -> Results:
    with private_ray():
        import ray
        from ray import serve

        from actors.admission.actor import AdmissionActor
        from actors.common.ray_compat import REPLICA_ENVIRONMENT, SERVE_NAMESPACE

        serve.start(proxy_location="Disabled")
        options = {"num_cpus": 0, "runtime_env": {"env_vars": REPLICA_ENVIRONMENT}}
        timeouts = Timeouts(link_s=60)
        actor = serve.deployment(AdmissionActor, ray_actor_options=options).bind(
            QueueLimits(), timeouts
        )
        address = serve.run(actor, route_prefix=None).address.remote().result()
        load = ray.remote(Load).options(name="load", namespace=SERVE_NAMESPACE).remote()
        placements, reports = ray.get(load.run.remote(address))
    case = Case(placements, REQUIRED_PER_S, "placements/s", "measured", higher_is_better=True)
    notes = [f"It took {reports:,.0f} reports a second meanwhile.", *admission_core.notes()]
    return Results({"placements": case}, notes)
