"""One cluster of the real model, on two replicas, for this folder's tests."""

import openai
import pytest

from benchmarks.harness.servers import paceline


@pytest.fixture(scope="package")
def server():
    flags = ["--replicas", "2", "--dtype", "float32", "--max-model-len", "4096"]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with paceline(*flags, "--enable-prompt-tokens-details") as running:
        yield running


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as opened:
        yield opened
