"""The real actors and links in one event loop, with no Ray, and a script for each engine."""

import asyncio
import contextlib
import functools
import itertools
import uuid
from types import SimpleNamespace

import msgspec
import uvloop

from actors.admission import actor as admission_actor
from actors.api.caller import CALLER, Caller
from actors.api.generations import Generation
from actors.common.background import Background
from actors.common.messages import (
    Abort,
    Began,
    Disconnect,
    Drain,
    EngineReady,
    Output,
    Reported,
    Run,
)
from actors.config.layout import Layout
from actors.config.settings import Place
from actors.gateway import streams
from actors.gateway.outcomes import Outcomes
from actors.links import transports
from actors.links.link import Endpoint
from actors.worker import actor as worker_actor
from actors.worker import leader
from actors.worker.engine_process import EngineProcess
from scheduler.admission.queue.bounds import QueueLimits
from tests.scheduler.support import report

HARMFUL = b"harmful"
TIMEOUTS = SimpleNamespace(link_s=30, stall_s=60, drain_s=0.6)


def in_a_loop(test):
    """Runs an asynchronous test on the event loop that Serve uses."""

    @functools.wraps(test)
    def run(*arguments, **options):
        uvloop.run(test(*arguments, **options))

    return run


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


class ScriptedEngine:
    """Gives each request the tokens 0, 1, 2 and so on, one each time that `step` is called."""

    def __init__(self, length):
        self.runs = {}
        self._report = functools.partial(report, context_length=length)
        self.draining = False
        self._sequence = itertools.count(1)
        self._out = asyncio.Queue()
        self._out.put_nowait([EngineReady(0, "", length, "scripted", None, [])])

    def send(self, message):
        received = []
        match message:
            case Run():
                self._out.put_nowait([Began(message.client, message.id)])
                self.runs[message.id] = message, itertools.count(len(message.delivered))
                received = [message.id]
            case Abort(run_id):
                self.runs.pop(run_id, None)
            case Disconnect(client):
                self.runs = {id: run for id, run in self.runs.items() if run[0].client != client}
            case Drain():
                self.draining = True
        state = {"running": len(self.runs), "draining": self.draining, "received": received}
        self._out.put_nowait([Reported(self._report(sequence=next(self._sequence), **state))])

    def step(self):
        if any(run.request == HARMFUL for run, _ in self.runs.values()):
            self.crash()
        for run, tokens in self.runs.values():
            payload = msgspec.msgpack.encode((run.id, next(tokens)))
            self._out.put_nowait([Output(run.client, payload, 0)])

    def crash(self):
        self.runs = {}
        self._out.put_nowait(None)

    async def receive(self):
        return await self._out.get()

    async def stop(self):
        self.crash()
        return 70


class Gateway:
    """A gateway's `Streams`, with lists of tokens in place of vLLM's API server."""

    def __init__(self, cluster):
        self.tokens, self.errors = {}, {}
        self.outcomes, self.background = Outcomes(), Background()
        self.endpoint = Endpoint(self, uuid.uuid4().hex, TIMEOUTS.link_s, self.background)
        parts = self.endpoint, cluster.handle, "", self.outcomes
        self.streams = streams.Streams(*parts, self.errors.__setitem__, 300, groups=cluster.groups)
        self.streams.begin(self.background)

    def ask(self, name, request=b"", caller=None, tokens=10, request_tokens=None):
        CALLER.set(caller or Caller())
        self.tokens[name] = []
        weights = {"billed_tokens": tokens, "request_tokens": request_tokens or tokens}
        self.streams.start(Generation(name, request, tokens, 1000, 0, 0, (), name, **weights))

    def receive(self, link, message):
        if isinstance(message, Output):
            run_id, token = msgspec.msgpack.decode(message.payload)
            if name := self.streams.advance(run_id, [token], False, None, 0):
                self.tokens[name].append(token)
        self.streams.receive(link, message)

    def lost(self, link):
        self.streams.lost(link)


class InProcessCluster:
    def __init__(self, monkeypatch):
        self.workers, self.gateways = [], []
        self.groups = []
        self.blocked = set()
        """(sender, receiver) addresses between which a batch never arrives."""
        self.handle = SimpleNamespace(
            address=SimpleNamespace(remote=lambda: self.admission.address())
        )
        for module in admission_actor, worker_actor:
            monkeypatch.setattr(module, "prepare_replica", lambda: None)
        for module in admission_actor, leader:
            monkeypatch.setattr(module, "own_address", lambda: self._address)
        for module in leader, streams:
            monkeypatch.setattr(module, "node_address", lambda: "127.0.0.1")
        monkeypatch.setattr(admission_actor, "GATHER_S", 0)
        monkeypatch.setattr(worker_actor, "place_in_gang", lambda: (0, self._address))
        monkeypatch.setattr(EngineProcess, "start", self._start_engine)
        monkeypatch.setattr(transports, "by_ray", self._no_such_actor)
        monkeypatch.setattr(Endpoint, "deliver", self._unless_blocked(Endpoint.deliver))

    async def start(self, workers, gateways=1):
        await self.start_admission()
        for _ in range(workers):
            await self.start_worker()
        self.gateways = [Gateway(self) for _ in range(gateways)]
        await until(lambda: all(self.reachable(g) == workers for g in self.gateways))
        return self.gateways

    async def start_admission(self):
        self.admission = await self._construct(
            admission_actor.AdmissionActor, QueueLimits(), TIMEOUTS
        )

    async def start_worker(self, group="default", length=None):
        settings = SimpleNamespace(length=length or 4096, layout=Layout(), place=Place())
        worker = await self._construct(
            worker_actor.WorkerActor, group, settings, TIMEOUTS, self.handle
        )
        self.workers.append(
            SimpleNamespace(actor=worker, engine=self._engine, address=self._address)
        )

    def reachable(self, gateway):
        return len(gateway.streams._failover.reachable)

    def running(self):
        return [len(worker.engine.runs) for worker in self.workers]

    async def step_until(self, condition):
        def stepped():
            for worker in self.workers:
                worker.engine.step()
            return condition()

        await until(stepped)

    async def _construct(self, actor_class, *arguments):
        # Serve awaits the constructor and the destructor, which plain Python does not.
        plain = type(
            "Actor", (actor_class,), {"__del__": lambda _: None, "stop": actor_class.__del__}
        )
        actor, self._address = plain.__new__(plain), uuid.uuid4().hex
        await actor.__init__(*arguments)
        return actor

    async def _start_engine(self, settings, _listener):
        self._engine = ScriptedEngine(settings.length)
        return self._engine

    async def _no_such_actor(self, address, _deliver):
        raise ValueError(address)

    def _unless_blocked(self, deliver):
        def guarded(endpoint, parcel):
            link_id, opener, _ = msgspec.msgpack.decode(parcel)
            with contextlib.suppress(KeyError):
                opener = opener or endpoint.links[link_id].peer
            return (opener, endpoint.address) not in self.blocked and deliver(endpoint, parcel)

        return guarded
