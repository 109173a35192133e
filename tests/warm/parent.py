"""Imports what vLLM stands on once, and forks a process for each stand-in that connects.

vLLM, Ray and Paceline are left to the forks, because their imports read the environment.
"""

import contextlib
import ctypes
import fcntl
import gc
import importlib
import marshal
import os
import runpy
import signal
import socket
import sys
import threading
from pathlib import Path

PR_SET_PDEATHSIG = 1
LIBC = ctypes.CDLL(None, use_errno=True)
LIBRARIES = """
    torch._dynamo torch._functorch.aot_autograd torch._inductor.pattern_matcher torchvision
    transformers.modeling_utils transformers.models.auto.image_processing_auto
    transformers.models.auto.modeling_auto transformers.models.auto.tokenization_auto
    aiohttp av compressed_tensors cutlass fastapi httpx numba openai scipy.signal xgrammar
"""
# Above the number of any descriptor that a program inherits.
SPARE_DESCRIPTORS = 500


def serve(listener):
    """Returns only in a fork, with what it is to run."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        stand_in, _ = listener.accept()
        if not os.fork():
            break
        stand_in.close()
    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    message, received, *_ = socket.recv_fds(stand_in, 1 << 20, 250)
    pid, program, sys.argv, sys.path[:], environment, numbers = marshal.loads(message)
    descriptors = [fcntl.fcntl(each, fcntl.F_DUPFD, SPARE_DESCRIPTORS) for each in received]
    for each in received:
        os.close(each)
    if fork := os.fork():
        os.closerange(SPARE_DESCRIPTORS, 2 * SPARE_DESCRIPTORS)
        end_together(fork, stand_in)
    stand_in.close()
    take_the_place_of(pid, environment, zip(descriptors, numbers, strict=True))
    return program


def end_together(fork, stand_in):
    def kill_when_the_stand_in_ends():
        with contextlib.suppress(ConnectionError):
            stand_in.recv(1)
        os.kill(fork, signal.SIGKILL)

    # A thread, because conda-forge's Python lacks `os.pidfd_open`.
    threading.Thread(target=kill_when_the_stand_in_ends).start()
    with contextlib.suppress(ConnectionError):
        stand_in.send(b"%d" % fork)
    status = os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])
    with contextlib.suppress(ConnectionError):
        stand_in.send(b"%d" % status)
    os._exit(0)


def take_the_place_of(pid, environment, descriptors):
    # Ray ends a worker's whole process group.
    os.setpgid(0, 0)
    folder = Path(f"/proc/{pid}/cwd").readlink()
    for kind in "net", "mnt":
        theirs = Path(f"/proc/{pid}/ns/{kind}")
        if not theirs.samefile(f"/proc/self/ns/{kind}"):
            with theirs.open() as namespace:
                if LIBC.setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), "setns failed")
    os.chdir(folder)
    for descriptor, number in descriptors:
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(environment)
    # torch read this variable as it was imported.
    sys.modules["torch"].set_num_threads(int(environment.get("OMP_NUM_THREADS", os.cpu_count())))


def main(listener):
    LIBC.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    gc.disable()
    for name in LIBRARIES.split():
        importlib.import_module(name)
    assert not sys.modules.keys() & {"vllm", "ray", "grpc", "actors"}
    gc.freeze()
    gc.enable()
    program = serve(listener)
    if sys.argv[0] == "-m":
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    elif sys.argv[0] == "-c":
        exec(program, {})
    else:
        runpy.run_path(program, run_name="__main__")


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
