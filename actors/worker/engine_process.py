"""A worker's end of the child process that runs its engine."""

import asyncio
import contextlib
import math
import os
import signal
import socket
import sys
import sysconfig

import msgspec
import psutil

from actors.common.messages import Message, decode
from actors.common.ray_compat import operators_thread_count
from actors.common.replica import node_address
from actors.common.resources import cpu_cores
from actors.config.settings import EngineSettings
from actors.engine.cpu import NO_GPUS
from actors.links.frames import frame, read_frame
from actors.worker.watchdog import COMPILE_LIMIT_S


class EngineProcess:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._process = process
        self._reader = reader
        self._writer = writer

    @classmethod
    async def start(
        cls, settings: EngineSettings, listener: socket.socket | None = None
    ) -> "EngineProcess":
        """At `listener`, it waits for its replica's other engines."""
        ours, theirs = socket.socketpair()
        descriptors = [end.fileno() for end in (theirs, listener) if end]
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "actors.engine.core", *map(str, descriptors)),
                stdin=asyncio.subprocess.PIPE,
                pass_fds=descriptors,
                env=_environment(settings),
            )
        # The settings may hold a token, and every user of the machine can read a command line.
        assert process.stdin is not None
        process.stdin.write(msgspec.json.encode(settings))
        process.stdin.close()
        return cls(process, *await asyncio.open_connection(sock=ours))

    def send(self, message: Message) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame([message]))

    async def receive(self) -> list[Message] | None:
        """The engine's next batch, or None once it has exited."""
        try:
            return decode(await read_frame(self._reader))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None

    async def stop(self) -> int:
        """Ends the engine whatever its state, and returns its exit status."""
        with contextlib.suppress(TimeoutError):
            # An engine that is already exiting gets 0.1 s, so that its own status is reported.
            await asyncio.wait_for(self._process.wait(), 0.1)
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()
        self._writer.close()
        return await self._process.wait()


def describe_exit(status: int | None) -> str:
    if status is None:
        return "The replica has lost its worker on another node."
    if status == -signal.SIGKILL:
        return "The engine was killed, as happens when the machine runs out of memory."
    return f"The engine exited with status {status}. The log has its last output."


def _environment(settings: EngineSettings) -> dict[str, str]:
    environment = {"VLLM_NO_USAGE_STATS": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    # vLLM would otherwise give up on a rank after 300 s, even one that is compiling a kernel.
    environment["VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"] = str(COMPILE_LIMIT_S)
    if settings.place.engines > 1:
        environment |= _network(node_address())
    environment |= os.environ
    # The engine, and the ranks that vLLM spawns, import from the same folders as this actor, which
    # may include one from Ray's runtime environment. Python must not add the current folder.
    environment["PYTHONSAFEPATH"] = "1"
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    # vLLM runs programs that were installed with it, such as FlashInfer's ninja, from the PATH.
    programs, path = sysconfig.get_path("scripts"), os.get_exec_path()
    environment["PATH"] = os.pathsep.join(path if programs in path else [programs, *path])
    if not settings.gpus:
        # Ray leaves every GPU visible to an actor that has reserved none.
        environment["CUDA_VISIBLE_DEVICES"] = NO_GPUS
    return environment | _threads(settings)


def _network(address: str) -> dict[str, str]:
    """Engines reach each other where Ray does. Gloo and vLLM would each guess at an interface."""
    interfaces = psutil.net_if_addrs().items()
    name = next((n for n, own in interfaces if any(a.address == address for a in own)), None)
    return {"VLLM_HOST_IP": address} | ({"GLOO_SOCKET_IFNAME": name} if name else {})


def _threads(settings: EngineSettings) -> dict[str, str]:
    """Each device gets its share of the node's cores, unless the operator has chosen a number."""
    if chosen := operators_thread_count():
        return {"OMP_NUM_THREADS": chosen}
    devices = min(settings.layout.rank_devices, settings.layout.node_devices)
    threads = max(math.floor(cpu_cores() * settings.node_share / devices), 1)
    # With this mark, vLLM drops to one thread once the weights have loaded.
    mark = {"VLLM_OMP_NUM_THREADS_SET_BY_VLLM": "1"} if settings.gpus else {}
    return {"OMP_NUM_THREADS": str(threads)} | mark
