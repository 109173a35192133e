"""Plain `vllm serve` on the platform, which the benchmarks use as a baseline."""

import ipaddress

import openai
import psutil
import pytest

from benchmarks.harness.servers import BIN, free_port, spawn
from cluster.config import DEFAULT_MODEL

pytestmark = pytest.mark.engine


def test_it_answers_with_no_flags_and_listens_on_loopback_only():
    port = free_port()
    command = [BIN / "vllm", "serve", DEFAULT_MODEL, "--host", "127.0.0.1", "--port", str(port)]
    # With this variable empty, as Ray may leave it, vLLM believes that Triton will work.
    with spawn(command, port, CUDA_VISIBLE_DEVICES="") as server:
        server.await_ready()
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            completion = client.chat.completions.create(
                model=DEFAULT_MODEL,
                messages=[{"role": "user", "content": "What is the capital of France?"}],
                max_tokens=12,
                top_p=0.01,
            )
        assert "Paris" in completion.choices[0].message.content
        listening = [
            ipaddress.ip_address(connection.laddr.ip)
            for process in server.processes()
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        ]
        assert listening
        assert all(address.is_loopback for address in listening)
