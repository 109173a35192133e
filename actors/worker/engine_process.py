"""A worker's end of the child process that runs its engine."""

import asyncio
import contextlib
import math
import os
import socket
import sys
from collections.abc import Sequence

import msgspec

from actors.links.frames import framed, read_frame
from actors.messages import Message, decode, encode
from actors.resources import cpu_cores
from actors.settings import EngineSettings
from actors.worker.watchdog import COMPILE_LIMIT_S


def frame(messages: Sequence[Message]) -> bytes:
    return framed(encode(messages))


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
    async def start(cls, settings: EngineSettings) -> "EngineProcess":
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "actors.engine.core", str(theirs.fileno())),
                stdin=asyncio.subprocess.PIPE,
                pass_fds=[theirs.fileno()],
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


def _environment(settings: EngineSettings) -> dict[str, str]:
    environment = {"VLLM_NO_USAGE_STATS": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    # vLLM would otherwise give up on a rank after 300 s, even one that is compiling a kernel.
    environment["VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"] = str(COMPILE_LIMIT_S)
    environment |= os.environ
    # The engine, and the ranks that vLLM spawns, import from the same folders as this actor, which
    # may include one from Ray's runtime environment. Python must not add the current folder.
    environment["PYTHONSAFEPATH"] = "1"
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    # Ray has set this for the actor, which needs one thread. Each rank needs its share of cores.
    threads = math.floor(cpu_cores() * settings.node_share / max(settings.gpus, 1))
    environment["OMP_NUM_THREADS"] = str(max(threads, 1))
    if settings.gpus:
        # With this mark, vLLM drops to one thread once the weights have loaded.
        environment["VLLM_OMP_NUM_THREADS_SET_BY_VLLM"] = "1"
    return environment
