"""One real replica with a tiny cache and the fast path off, started as a newcomer would."""

import re
import signal
from pathlib import Path

import anthropic
import openai
import psutil
import pytest

from benchmarks.harness.servers import BIN, free_port, spawn
from cluster.config import DEFAULT_MODEL
from tests.reference import assert_as_transformers, greedy, story

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    port = free_port()
    config = tmp_path_factory.mktemp("small") / "config.yaml"
    config.write_text("timeouts: {failover_s: 1}\ngroups: {default: {cpus: 1}}")
    flags = ["--port", str(port), "--chunk-size", "23", "--no-steady-decode", "--dtype=float32"]
    flags += ["--max-model-len", "200", "--block-size", "16", "--num-gpu-blocks-override", "25"]
    with spawn([BIN / "paceline", "serve", "--config", config, *flags], port) as started:
        yield started.await_ready("Ctrl-C")


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def test_the_summary_is_short_and_the_logs_are_elsewhere(server):
    summary = server.log.read_text()
    assert len(summary.splitlines()) < 12
    assert f"curl {server.url}/v1/chat/completions" in summary
    assert re.search(r"cpu, [\d.]+ GB, chunks up to 23 tokens", summary)
    assert "V1 LLM engine" in Path(re.search(r"Logs are in (\S+)\. ", summary)[1]).read_text()


def test_in_small_chunks_with_the_fast_path_off(client, server):
    completion = greedy(client, story("wind", 9), 8)
    assert_as_transformers(completion)
    assert server.metric("paceline_chunks_total") >= completion.usage.prompt_tokens / 23
    assert server.metric("paceline_steady_decode_hits_total") == 0
    assert server.metric("paceline_steady_decode_fallbacks_total", reason="off") > 8


def test_after_a_preemption(client, server):
    assert_as_transformers(greedy(client, ["The cat", "A ship", "My aunt", "No"], 100))
    assert server.metric("paceline_preemptions_total") > 0


def test_a_stream_that_cannot_go_on_ends_in_an_error_on_every_route(client, server):
    story = {"model": DEFAULT_MODEL, "stream": True, "extra_body": {"ignore_eos": True}}
    ask = [{"role": "user", "content": "Tell a long story."}]
    claude = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)

    def one_on_each_route(length):
        return [
            client.completions.create(prompt="Once", max_tokens=length, **story),
            client.chat.completions.create(messages=ask, max_tokens=length, **story),
            client.responses.create(input=ask, max_output_tokens=length, **story),
            claude.messages.create(messages=ask, max_tokens=length, **story),
        ]

    # A route's first use is slow, and would give the first stream time to end.
    assert all(map(list, one_on_each_route(2)))
    worker = psutil.Process(server.cluster()["replicas"][0]["pid"])
    streams = one_on_each_route(60)
    worker.kill()
    for stream in streams:
        with pytest.raises((openai.APIError, anthropic.APIError), match="cannot go on"):
            list(stream)


def test_ctrl_c_leaves_no_process_behind(server):
    family = server.processes()
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait(60) == 0
    assert len(family) > 5
    assert psutil.wait_procs(family, timeout=5)[1] == []
