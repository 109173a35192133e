"""`paceline serve`'s end of its driver process, through which it also notices Ray's death."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
from typing import IO

import psutil

from actors.config.settings import StartupError
from cluster.launch import events

# How long the driver may take to clean up, before it and all that it started are killed.
STOP_S = 15
# -P keeps the current folder off the import path. The others get a crash's output into the log.
PYTHON = (sys.executable, "-P", "-u", "-X", "faulthandler")


class DriverProcess(contextlib.AbstractContextManager["DriverProcess"]):
    """Leaving the context ends the driver and every process of its private Ray."""

    def __init__(self, plan: events.LaunchPlan, log: IO[bytes] | None) -> None:
        """With no `log`, the driver writes to this process's own output."""
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [*PYTHON, "-m", "cluster.launch.driver", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                # Ctrl-C then reaches only this process, and the session's id marks Ray's processes.
                start_new_session=True,
            )
        self._vital_pids: list[int] = []
        # Ray records its driver's command line, so API keys must not travel there.
        self.send(plan)

    def send(self, message: events.LaunchPlan | events.FinishRequests | events.Redeploy) -> None:
        with contextlib.suppress(OSError):  # The driver has died, which `receive` reports.
            self._connection.send(message)

    def receive(self, timeout_s: float) -> events.DriverEvent | None:
        """The driver's next event, if one comes in time. Raises if Ray or the driver has failed."""
        try:
            event = self._connection.recv() if self._connection.poll(timeout_s) else None
        except (EOFError, OSError):
            raise StartupError("Ray stopped unexpectedly.") from None
        if self._ray_died():
            raise StartupError("Ray stopped unexpectedly.")
        match event:
            case events.DriverFailed(reason):
                raise StartupError(reason)
            case events.RayStarted(vital_pids):
                self._vital_pids = vital_pids
        return event

    def _ray_died(self) -> bool:
        try:
            return psutil.STATUS_ZOMBIE in (psutil.Process(p).status() for p in self._vital_pids)
        except psutil.NoSuchProcess:
            return True

    def __exit__(self, *_: object) -> None:
        ray_died = self._ray_died()
        self._connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if ray_died else STOP_S)
        # Ray's processes lose their parents as Ray dies, but they stay in the driver's session.
        survivors = []
        for process in psutil.process_iter():
            with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
                if os.getsid(process.pid) == self._process.pid:
                    process.kill()
                    survivors.append(process)
        self._process.wait()
        psutil.wait_procs(survivors, timeout=1)
