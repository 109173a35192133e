"""Saves a cluster's processes from each importing torch. See tests/README.md."""

import contextlib
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.harness.servers import ROOT
from tests.rays import running

HERE = Path(__file__).parent


@dataclass(frozen=True)
class WarmParent:
    pid: int
    variables: dict[str, str]
    """The actors and engines of a cluster that has these are this parent's forks."""

    def forks(self):
        return psutil.Process(self.pid).children(recursive=True)


@contextlib.contextmanager
def warm_parent(folder):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address := str(folder / "socket"))
        listener.listen()
        command = [sys.executable, "-P", "-u", HERE / "parent.py", str(listener.fileno())]
        options = {"pass_fds": [listener.fileno()], "start_new_session": True}
        with running(command, folder / "log", stdin=subprocess.DEVNULL, **options) as process:
            listener.close()  # So that a start fails at once if the parent has died.
            variables = {"PACELINE_WARM_PARENT": address, "PYTHONPATH": f"{ROOT}:{HERE / 'hook'}"}
            yield WarmParent(process.pid, variables)
