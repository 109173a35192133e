"""A gateway notices when a background part of vLLM's frontend dies."""

import threading

import httpx
import pytest
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreOutputs

from benchmarks.harness.servers import modelled_flags, wait_for
from tests.actors.engine.local import local_server

pytestmark = pytest.mark.engine


@pytest.fixture
def server():
    """A new one for each test, because each breaks it."""
    with local_server(*modelled_flags(instant=True, host_ms=0)) as running:
        yield running


def run_on_a_thread(function, **arguments):
    thread = threading.Thread(target=function, kwargs=arguments)
    thread.start()
    thread.join()


def test_the_output_handler_s_death_breaks_the_server(server):
    def ask():
        return httpx.post(f"{server.url}/v1/completions", json={"prompt": "a"}, timeout=None)

    assert ask().is_success and not server.api.broken
    server.portal.call(server.line.core._outputs.put_nowait, EngineCoreOutputs(outputs=[None]))
    wait_for(lambda: server.api.broken)
    assert ask().is_server_error


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_thread_that_dies_in_vllm_breaks_the_server_and_another_does_not(server):
    run_on_a_thread(lambda: 1 / 0)
    assert not server.api.broken
    run_on_a_thread(SamplingParams, n=-1)
    assert server.api.broken
