"""Forks a gateway's helper process on demand, from a copy of the gateway made at its start.

A new Python would take ten seconds and a gigabyte to import vLLM. A fork shares the gateway's copy.
It is made before the gateway has a tokenizer or any thread of vLLM's, which would not survive it.
"""

import contextlib
import ctypes
import logging
import os
import signal
import socket
import stat
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

PR_SET_PDEATHSIG = 1
HELPER_NICENESS = 5


class Spawner:
    """The gateway's end of a process that has at most one child, and ends with the gateway."""

    def __init__(self, main: Callable[[socket.socket], None]) -> None:
        """`main` runs in each child, with the other end of the socket that `start` returns."""
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with warnings.catch_warnings():
            # Python warns of Ray's threads. The copy never calls Ray.
            warnings.simplefilter("ignore", DeprecationWarning)
            self._pid = _fork(lambda: _serve(theirs, main))
        theirs.close()

    @property
    def alive(self) -> bool:
        return not os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)

    def start(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._control, [b"start"], [theirs.fileno()])
        return ours

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self._control.send(b"kill")

    def close(self) -> None:
        self._control.close()
        os.waitpid(self._pid, 0)


def _fork(work: Callable[[], None]) -> int:
    return os.fork() or _run_and_exit(work)


def _run_and_exit(work: Callable[[], None]) -> NoReturn:
    """Never returns into the gateway's code, nor runs its exit handlers."""
    try:
        work()
    except BaseException as error:
        # The error's message may quote a request.
        trace = "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__
        logging.getLogger("ray.serve").error("The helper process failed:\n%s", trace)
    finally:
        os._exit(0)


def _serve(control: socket.socket, main: Callable[[socket.socket], None]) -> None:
    _leave_gateway(keep=control.fileno())
    child = None
    while True:
        command, descriptors, *_ = socket.recv_fds(control, 16, 1)
        if child is not None:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            child = None
        if not command:
            return
        for descriptor in descriptors:
            with socket.socket(fileno=descriptor) as connection:
                child = _fork(lambda: _be_helper(connection, main))


def _leave_gateway(keep: int) -> None:
    """Lets go of the gateway's sockets and pipes, or its peers would not notice its death.

    Each becomes /dev/null, since Python objects still hold the numbers, which must not be reused.
    """
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in [int(entry.name) for entry in Path("/proc/self/fd").iterdir()]:
        with contextlib.suppress(OSError):
            if descriptor > 2 and descriptor != keep and not _is_file(descriptor):
                os.dup2(null, descriptor)
    signal.set_wakeup_fd(-1)
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGCHLD:
        signal.signal(number, signal.SIG_DFL)
    # Serve's handlers call into Ray.
    logger = logging.getLogger("ray.serve")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False


def _is_file(descriptor: int) -> bool:
    return stat.S_ISREG(os.fstat(descriptor).st_mode)


def _be_helper(connection: socket.socket, main: Callable[[socket.socket], None]) -> None:
    """It gives way to the gateway, for the CPU and when the kernel must kill for memory."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    os.nice(HELPER_NICENESS)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    main(connection)
