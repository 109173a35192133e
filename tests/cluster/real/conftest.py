"""One cluster of the real model, on two replicas, for this folder's tests."""

import openai
import pytest

from benchmarks.harness.servers import BIN, free_port, spawn


@pytest.fixture(scope="package")
def server():
    flags = ["--replicas", "2", "--dtype", "float32", "--max-model-len", "4096"]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    flags += ["--enable-prompt-tokens-details", "--disable-log-stats"]
    port = free_port()
    # As a newcomer starts it: with no configuration file, and without --verbose.
    with spawn([BIN / "paceline", "serve", "--port", str(port), *flags], port) as started:
        yield started.await_ready("Ctrl-C")


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as opened:
        yield opened
