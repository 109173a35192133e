"""Paceline and `vllm serve`, started with the same flags, on the modelled GPU and behind TLS."""

import contextlib
import ssl
from typing import NamedTuple

import httpx
import pytest

from benchmarks.harness.servers import BIN, Server, free_port, modelled_flags, spawn
from cluster.config import DEFAULT_MODEL
from tests.certificates import write_certificate

KEY, ORIGIN, NAME = "s3cret", "https://app.example", "acme/chat"


class Side(NamedTuple):
    server: Server
    client: httpx.Client
    tls: ssl.SSLContext


@pytest.fixture(scope="package")
def both(tmp_path_factory, warm):
    folder = tmp_path_factory.mktemp("parity")
    (key, certificate), config = write_certificate(folder), folder / "vllm.yaml"
    config.write_text(
        "max-model-len: 32768\ndisable-log-stats: false\nenable-lora: false\n"
        "allowed-media-domains: []\nenable-request-id-headers: true\nhost: 127.0.0.1\n"
    )
    flags = [
        *modelled_flags(),
        "--enable-prompt-tokens-details",  # It is on by default only in Paceline.
        *("--config", config, "--api-key", KEY, "--served-model-name", NAME, "alias"),
        *("--root-path", "/llm", "--allowed-origins", f'["{ORIGIN}"]'),
        *("--ssl-keyfile", key, "--ssl-certfile", certificate, "--sse-keep-alive-interval", "1"),
        *("--middleware", "tests.cluster.parity.middleware.stamp", "--response-role", "helper"),
        *("--fingerprint-mode", "custom", "--fingerprint-value", "ours"),
    ]
    tls = ssl.create_default_context(cafile=certificate)
    with contextlib.ExitStack() as stack:
        sides = []
        # On one thread, `vllm serve` can fork its engine, which then need not import vLLM again.
        forking = {"OMP_NUM_THREADS": "1", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
        for program, variables in ("paceline", warm.variables), ("vllm", forking):
            port = free_port()
            command = [BIN / program, "serve", DEFAULT_MODEL, "--port", str(port), *flags]
            server = stack.enter_context(
                spawn(command, port, VLLM_MAX_STOP_STRINGS="2", **variables)
            )
            client = httpx.Client(
                base_url=f"https://127.0.0.1:{port}",
                headers={"Authorization": f"Bearer {KEY}", "Origin": ORIGIN},
                verify=tls,
                timeout=120,
                trust_env=False,
            )
            sides.append(Side(server, stack.enter_context(client), tls))
        sides[0].server.await_ready("is serving HuggingFaceTB/SmolLM2-135M-Instruct at https://")
        sides[1].server.await_ready("Application startup complete")
        yield sides


@pytest.fixture
def ours(both):
    return both[0]
