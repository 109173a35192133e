"""Python runs this as it starts. A program that would import torch becomes a stand-in here.

The stand-in has `tests/warm/parent.py` run the program, passes signals on, and ends as it ends.
"""

import contextlib
import ctypes
import marshal
import os
import signal
import socket
import sys

PR_SET_PDEATHSIG = 1
ENGINE = "actors.engine.core"
# Which actor a Ray worker will be is not known yet, so all of them go.
HEAVY = ENGINE, "cluster.launch.flag_check", "default_worker.py", "import spawn_main"


def inherited_descriptors():
    for name in os.listdir("/proc/self/fd"):  # noqa: PTH208
        with contextlib.suppress(OSError):  # That of the listing itself.
            os.fstat(int(name))
            yield int(name)


def stand_in_for(program, address):
    if program == ENGINE:  # It would ask for this itself, but its parent will not be the worker.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    descriptors = list(inherited_descriptors())
    start = os.getpid(), program, sys.argv, sys.path, dict(os.environ), descriptors
    parent = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    parent.connect(address)
    socket.send_fds(parent, [marshal.dumps(start)], descriptors)
    for descriptor in descriptors:
        os.close(descriptor)

    pid = int(parent.recv(16))
    for stop in signal.SIGINT, signal.SIGTERM:
        signal.signal(stop, lambda number, _: os.kill(pid, number))
    status = int(parent.recv(16) or -signal.SIGKILL)
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to remove.
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


# The module, code or script that follows Python's own flags.
program = sys.orig_argv[-len(sys.argv)]
if any(sign in program for sign in HEAVY):
    stand_in_for(program, os.environ["PACELINE_WARM_PARENT"])
