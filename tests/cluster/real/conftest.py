"""One cluster of the real model, on two replicas, for this folder's tests."""

import shlex

import openai
import pytest

from benchmarks.harness.servers import BIN, free_port, spawn
from tests.manual.pages import Page


@pytest.fixture(scope="package")
def server():
    # As a newcomer starts it: by the manual's line, with no configuration file and no --verbose.
    program, *words = shlex.split(Page("serve").start.command)
    flags = ["--dtype", "float32"]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    flags += ["--disable-log-stats"]
    port = free_port()
    with spawn([BIN / program, *words, "--port", str(port), *flags], port) as started:
        yield started.await_ready("Ctrl-C")


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as opened:
        yield opened
