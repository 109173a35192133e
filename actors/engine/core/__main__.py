"""The engine's process. It is a child of the worker, so that no step shares a GIL with Ray."""

import ctypes
import os
import signal
import socket
import sys
import traceback

import msgspec

from actors.common.heap import lasting_objects
from actors.common.messages import EngineFailed
from actors.config.settings import EngineSettings, HostCacheError
from actors.engine.core import fatal
from actors.links.frames import frame

PR_SET_PDEATHSIG = 1


def main() -> None:
    # The kernel ends this process with its parent, even when it is stuck in a device call.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    fatal.exit_on_thread_failure()
    descriptor, *listeners = map(int, sys.argv[1:])
    for inherited in descriptor, *listeners:
        os.set_inheritable(inherited, False)
    worker = socket.socket(fileno=descriptor)
    settings = msgspec.json.decode(sys.stdin.buffer.read(), type=EngineSettings)
    try:
        with lasting_objects():
            from actors.engine.core.loop import EngineLoop
            from actors.engine.core.meeting import Meeting
            from actors.engine.core.startup import start_devices, start_engine

        place = settings.place
        meeting = Meeting(place, next(iter(listeners), None)) if place.engines > 1 else None
        if meeting and not settings.layout.schedules_on(place.node):
            executor, ready = start_devices(settings, meeting)
            worker.sendall(frame([ready]))
            executor.start_worker_monitor(inline=True)
            fatal.exit_on_rank_death()
        loop = EngineLoop(start_engine(settings, meeting), worker)
    except Exception as error:
        failed = EngineFailed(str(error) or type(error).__name__, isinstance(error, HostCacheError))
        worker.sendall(frame([failed]))
        raise
    loop.run()


if __name__ == "__main__":
    try:
        main()
    except BaseException:
        traceback.print_exc()
    # A normal exit would wait for vLLM's threads, which do not end.
    os._exit(1)
