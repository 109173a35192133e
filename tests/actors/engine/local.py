"""A gateway's HTTP stack and one engine in this process, with no Ray between them.

All that touches vLLM is the product's own, and requests and outputs pass as the same bytes. It
starts in seconds, because vLLM is already imported.
"""

import asyncio
import contextlib
import threading
from dataclasses import dataclass
from functools import partial

import pytest
from anyio.from_thread import BlockingPortal, start_blocking_portal

from actors.api.caller import CALLER
from actors.api.memory import MemoryBudget
from actors.common.messages import Abort, Output, Run, decode
from actors.config.settings import ApiKey, EngineSettings, Limits
from actors.engine.core.loop import EngineLoop
from actors.engine.core.startup import start_engine
from actors.engine.frontend.api import ApiServer
from actors.engine.frontend.remote_core import RemoteCore
from actors.links.frames import FRAME_HEADER
from benchmarks.harness.servers import free_port
from cluster.config import DEFAULT_MODEL
from scheduler.messages import Targets
from tests.actors.gateway.support import http_app

# Each of these keys is its tenant's name. The last two share their caches.
TENANTS = {"search": None, "ads": None, "mail": "company", "maps": "company"}


class DirectLine:
    """Stands in for admission, the links and the worker: each request goes straight to the engine.

    It is the frontend's `StreamOwner`, and the engine's socket.
    """

    def __init__(self, engine):
        self.started = []
        self.cached_tokens = {}
        self.core = RemoteCore(self)
        self._loop = EngineLoop(engine, self)
        self._has_mail = asyncio.Event()

    def start(self, job):
        self.started.append(job)
        CALLER.get().admitted = True
        self._post(Run(job.id, job.request, job.priority, job.prefix_keys, seed=job.seed))

    def stop(self, job_id, *, cancelled):
        self._post(Abort(job_id))

    def prefill_began(self, run_id, _at_ms, cached_tokens):
        self.cached_tokens[run_id] = max(cached_tokens, self.cached_tokens.get(run_id, 0))

    def outgrow(self, *_):
        return None

    def advance(self, run_id, *_):
        return run_id

    def sendall(self, frame):
        for message in decode(frame[FRAME_HEADER.size :]):
            if isinstance(message, Output):
                self.core.accept(message.payload, self)

    async def run_engine(self):
        while True:
            if not self._loop.busy():
                await self._has_mail.wait()
            self._has_mail.clear()
            self._loop.turn()
            await asyncio.sleep(0)

    def _post(self, message):
        self._loop.receive(message)
        self._has_mail.set()


@dataclass
class LocalServer:
    url: str
    keyed_url: str
    """The same server, for those with the keys of `TENANTS`."""
    api: ApiServer
    line: DirectLine
    tally: object
    portal: BlockingPortal
    """Runs a function on the server's event loop."""

    def metric(self, name, **labels):
        """The sum of the engine's series with this name and these labels."""
        return sum(
            sample.value
            for family in self.tally.collect()
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )


@contextlib.contextmanager
def local_server(
    *flags,
    model=DEFAULT_MODEL,
    chunk_size=None,
    steady_decode=True,
    token_major_mrope=None,
    host_cache_bytes=None,
    **limits,
):
    settings = EngineSettings(
        model,
        list(flags),
        Targets(),
        0,
        1,
        chunk_size,
        steady_decode,
        token_major_mrope,
        host_cache_bytes,
    )
    keys = [ApiKey(key=name, tenant=name, cache_scope=scope) for name, scope in TENANTS.items()]

    @contextlib.asynccontextmanager
    async def serving():
        memory = MemoryBudget(limits.get("memory_bytes"))
        api, engine = (
            ApiServer(model, flags, Limits(**limits), memory.total_bytes),
            start_engine(settings),
        )
        line = DirectLine(engine)
        routes = await api.start(line.core, line)
        parts = {"model": routes, "memory": memory, "tasks": api.tasks, "names": api.names}
        urls, listeners = [], []
        for door in partial(http_app, **parts), partial(http_app, keys=keys, **parts):
            urls.append(f"http://127.0.0.1:{(port := free_port())}")
            listeners.append(api.listen(api.front(door, api.cards), "127.0.0.1", port, 1))
        api.follow([engine.ready])
        stepping = asyncio.create_task(line.run_engine())
        try:
            yield LocalServer(*urls, api, line, engine.scheduler.tally, portal)
        finally:
            await asyncio.gather(*(listener.close() for listener in listeners))
            stepping.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await stepping
            engine.core.shutdown()

    with pytest.MonkeyPatch.context() as patch, start_blocking_portal() as portal:
        # `ApiServer.start` sets this hook for the whole process, so have it put back afterwards.
        patch.setattr(threading, "excepthook", threading.excepthook)
        with portal.wrap_async_context_manager(serving()) as server:
            yield server
