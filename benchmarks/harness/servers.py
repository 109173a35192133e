"""Starts real servers as child processes, for the benchmarks and the tests."""

import contextlib
import itertools
import json
import os
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from actors.common.resources import cpu_cores
from benchmarks.harness.modelled_gpu.options import ModelledOptions
from cluster.config import DEFAULT_MODEL
from cluster.launch.private_ray import ENVIRONMENT, LOOPBACK
from cluster.planning.profiles import H100
from scheduler.simulation.curve import Surface, TabulatedCurve
from scheduler.simulation.workload import Profile
from scheduler.step_time import StepTime

T = TypeVar("T")

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
START_S = 400
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
MODELLED_EXECUTOR = "benchmarks.harness.modelled_gpu.worker.ModelledExecutor"
# Above Ray's workers' and below those that the kernel hands out, either of which a starting cluster
# could take before its gateway listens. Each process starts elsewhere, and repeats none soon.
PORTS = range(20_000, 32_000)
# Left to itself, httpx loads the system's certificates for every call, which takes 25 ms of CPU.
_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
_ports = itertools.islice(itertools.cycle(PORTS), os.getpid() * 97 % len(PORTS), None)


def modelled_flags(
    profile: Profile = H100, slowdown: float = 1.0, max_model_len: int = 131_072, **options: Any
) -> list[str]:
    """vLLM's flags for the modelled GPU, under either Paceline or `vllm serve`.

    `options` are fields of `ModelledOptions`, such as `layout`, `speculation` and `noise`.
    """
    own = {"curve": slowed(profile, slowdown).step_time, "kv_tokens": profile.kv_tokens}
    chosen = ModelledOptions.model_validate(own | options).model_dump(exclude_defaults=True)
    return [
        *("--distributed-executor-backend", MODELLED_EXECUTOR),
        *("--additional-config", json.dumps({"modelled_gpu": chosen}, separators=(",", ":"))),
        *(["--no-disable-hybrid-kv-cache-manager"] if "layout" in chosen else []),
        *("--hf-overrides", json.dumps({"max_position_embeddings": max_model_len})),
        *("--block-size", str(profile.block_size)),
        *("--max-num-seqs", str(profile.max_sequences), "--async-scheduling"),
    ]


def slowed(profile: Profile, slowdown: float) -> Profile:
    """The same device, with every step taking `slowdown` times as long."""
    if slowdown == 1:
        return profile
    curve = profile.step_time
    if isinstance(curve, StepTime):
        return replace(profile, step_time=curve.scaled(slowdown))
    assert isinstance(curve, TabulatedCurve)

    def scaled(surface: Surface) -> Surface:
        return Surface.of(lambda x, y: slowdown * surface.at(x, y), surface.xs, surface.ys)

    surfaces = curve.decode, curve.tokens, curve.prefix, curve.context
    decode, tokens, prefix, context = map(scaled, surfaces)
    slow = TabulatedCurve(decode, tokens, prefix, context, curve.chunk_size)
    return replace(profile, step_time=slow)


def free_port() -> int:
    for _ in PORTS:
        port = next(_ports)
        with contextlib.suppress(OSError), socket.create_server((LOOPBACK, port)):
            return port
    raise OSError(f"No port in {PORTS} is free.")


def wait_for(condition: Callable[[], T], timeout_s: float = 120, what: str = "") -> T:
    """The first true value that `condition` gives."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {timeout_s} s for {what or condition}.")
        time.sleep(0.05)
    return value


def http_get(url: str, **options: Any) -> httpx.Response:
    """For polling. Each call has a new connection, so that calls spread over the gateways."""
    return httpx.get(url, timeout=60, trust_env=False, verify=_TLS, **options)


@dataclass
class Server:
    url: str
    process: subprocess.Popen[bytes]
    log: Path
    api_key: str | None = None

    def get(self, path: str) -> httpx.Response:
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        return http_get(self.url + path, headers=headers)

    def cluster(self) -> dict[str, Any]:
        return wait_for(lambda: r.json() if (r := self.get("/cluster")).is_success else {})

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the series with this name and these labels."""
        # Parsing is slow, and a page has thousands of lines.
        lines = [line for line in self.get("/metrics").text.splitlines() if line.startswith(name)]
        return sum(
            sample.value
            for family in text_string_to_metric_families("\n".join(lines))
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def processes(self) -> list[psutil.Process]:
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def cpu_s(self) -> float:
        total_s = 0.0
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                total_s += sum(process.cpu_times()[:2])
        return total_s

    def listening(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, httpx.URL(self.url).port)) == 0

    def await_ready(self, sign: str | None = None) -> "Server":
        """Until `sign` is in the output or, with none, until the server is healthy."""

        def ready() -> bool:
            if self.process.poll() is not None:
                raise RuntimeError(f"The server exited:\n{self.log.read_text()[-6000:]}")
            if sign is not None:
                return sign in self.log.read_text()
            with contextlib.suppress(httpx.TransportError):
                return self.listening() and self.get("/health").is_success
            return False

        wait_for(ready, START_S, f"{self.url} to start; see {self.log}")
        return self


@contextlib.contextmanager
def spawn(command: Sequence[str | Path], port: int, **environment: str) -> Iterator[Server]:
    """Runs a server that will listen on `port`, and afterwards ends all that it started."""
    variables = os.environ | ENVIRONMENT | {"PYTHONPATH": str(ROOT)} | environment
    with tempfile.NamedTemporaryFile(prefix="server-", suffix=".log", delete=False) as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=variables, process_group=0)
    server = Server(f"http://127.0.0.1:{port}", process, Path(log.name))
    try:
        yield server
    finally:
        family = server.processes() if process.poll() is None else []
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(20)
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()


@contextlib.contextmanager
def paceline(
    *flags: str, model: str = DEFAULT_MODEL, config: dict[str, Any] | None = None, **variables: str
) -> Iterator[Server]:
    port = free_port()
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        json.dump({"version": 1} | (config or {}), file)
        file.flush()
        named = [] if "models" in (config or {}) else [model]
        command = [str(BIN / "paceline"), "serve", *named, "--verbose", "--config", file.name]
        with spawn([*command, "--port", str(port), *flags], port, **variables) as server:
            yield server.await_ready("Paceline is serving")


@contextlib.contextmanager
def vllm_serve(
    count: int,
    *flags: str,
    model: str = DEFAULT_MODEL,
    gpus_each: int = 0,
    program: Sequence[str] = (str(BIN / "vllm"),),
) -> Iterator[list[Server]]:
    """Stock replicas, which share the machine out as Paceline's would."""
    with contextlib.ExitStack() as stack:
        replicas = []
        for index in range(count):
            threads = max(int(cpu_cores()) // count, 1)
            variables = {"OMP_NUM_THREADS": str(threads)}
            if threads == 1:
                # Its engine then need not import vLLM again. A team of threads may not survive it.
                variables["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
            if gpus_each:
                gpus = range(index * gpus_each, (index + 1) * gpus_each)
                variables = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, gpus))}
            port = free_port()
            command = [*program, "serve", model, "--host", LOOPBACK, "--port", str(port)]
            command += ["--disable-uvicorn-access-log", *flags]
            replicas.append(stack.enter_context(spawn(command, port, **variables)))
        yield [replica.await_ready() for replica in replicas]


@contextlib.contextmanager
def vllm_router(replicas: Sequence[Server], policy: str = "cache_aware") -> Iterator[Server]:
    port = free_port()
    command = [str(BIN / "vllm-router"), "--host", LOOPBACK, "--port", str(port)]
    command += ["--prometheus-host", LOOPBACK, "--prometheus-port", str(free_port())]
    command += ["--policy", policy, "--log-level", "error", "--worker-startup-check-interval", "1"]
    with spawn([*command, "--worker-urls", *(replica.url for replica in replicas)], port) as router:
        yield router.await_ready()
