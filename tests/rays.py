"""Ray clusters started as an operator starts them, and network namespaces to keep them in."""

import contextlib
import ctypes
import os
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import psutil
import pytest
from huggingface_hub.constants import HF_HOME

from benchmarks.harness.servers import BIN, ROOT, START_S, free_port, wait_for
from cluster.launch.private_ray import ENVIRONMENT, LOOPBACK, OBJECT_STORE_BYTES, private_home

CLONE_NEWNET = 0x40000000
HEAD, OTHER = "10.99.0.1", "10.99.0.2"


def lacking(reason: str) -> NoReturn:
    """Skips a test that this machine cannot run. CI must run them all."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


@contextlib.contextmanager
def running(command: Sequence[str | Path], log: Path, **options) -> Iterator[subprocess.Popen]:
    """Runs a program, and afterwards kills it with all that it started."""
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            root = psutil.Process(process.pid)
            for member in [root, *root.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()


@dataclass(frozen=True)
class Namespace:
    pid: int
    """Of the process that keeps it alive. `ip link set DEVICE netns PID` takes this."""

    def command(self, *words: str | Path) -> list[str | Path]:
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net", *words]

    def run(self, *words: str) -> None:
        subprocess.run(self.command(*words), check=True)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Moves this thread in. The sockets, threads and processes that it then makes follow."""
        with Path("/proc/thread-self/ns/net").open() as outside:
            with Path(f"/proc/{self.pid}/ns/net").open() as inside:
                _set_namespace(inside.fileno())
            try:
                yield
            finally:
                _set_namespace(outside.fileno())


def _set_namespace(descriptor: int) -> None:
    # `os.setns` needs Python 3.12.
    if ctypes.CDLL(None, use_errno=True).setns(descriptor, CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")


@contextlib.contextmanager
def namespace() -> Iterator[Namespace]:
    """A new network namespace, whose only interface is loopback."""
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        lacking("A network namespace needs unshare, nsenter and ip.")
    # `cat` ends with its input, so the namespace cannot outlive the tests.
    holder = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo up && exec cat"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        if not process.stdout.readline():
            lacking("This user may not make a network namespace.")
        yield Namespace(process.pid)


@contextlib.contextmanager
def two_machines() -> Iterator[tuple[Namespace, Namespace]]:
    """Namespaces at HEAD and OTHER, joined by the device `cable`. This thread is in the first."""
    with namespace() as near, namespace() as far:
        near.run(
            "ip", "link", "add", "cable", "type", "veth", "peer", "cable", "netns", f"{far.pid}"
        )
        for space, ip in ((near, HEAD), (far, OTHER)):
            space.run("ip", "address", "add", f"{ip}/24", "dev", "cable")
            space.run("ip", "link", "set", "cable", "up")
        with near.entered():
            yield near, far


@dataclass(frozen=True)
class Node:
    address: str
    """The head's, as `--ray-address` takes it."""
    environment: dict[str, str]
    """What a client of the cluster needs in its own, the token included."""
    process: subprocess.Popen
    folder: Path


@contextlib.contextmanager
def node(
    *flags: str,
    head: Node | None = None,
    ip: str = LOOPBACK,
    prefix: Sequence[str | Path] = (),
    variables: Mapping[str, str] | None = None,
) -> Iterator[Node]:
    """`ray start` with these flags: a head or, given one, a node that joins it.

    `prefix` goes before the command. `namespace.command()` starts the node in that namespace.
    """
    environment = ENVIRONMENT | {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": head.environment["RAY_AUTH_TOKEN"] if head else secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0" if ip == LOOPBACK else "1",
        "PYTHONPATH": str(ROOT),
        **(variables or {}),
    }
    # In /tmp, because Ray keeps sockets here and a socket's path cannot be long.
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as name:
        folder, port = Path(name), free_port()
        role = [f"--address={head.address}"] if head else _head_flags(port, folder)
        command = [
            *(*prefix, BIN / "ray", "start", "--block", *role, f"--node-ip-address={ip}"),
            *(f"--object-store-memory={OBJECT_STORE_BYTES}", "--dashboard-agent-listen-port=0"),
            *flags,
        ]
        home = {"HOME": str(private_home(folder)), "HF_HOME": HF_HOME, "PYTHONUNBUFFERED": "1"}
        log = folder / "start.log"
        with running(command, log, env=os.environ | environment | home) as process:
            sign = "Ray runtime started"
            wait_for(lambda: process.poll() is not None or sign in log.read_text(), START_S, "Ray")
            assert process.poll() is None, log.read_text()
            yield Node(head.address if head else f"{ip}:{port}", environment, process, folder)


def _head_flags(port: int, folder: Path) -> list[str]:
    return ["--head", f"--port={port}", f"--temp-dir={folder}", "--include-dashboard=false"]
