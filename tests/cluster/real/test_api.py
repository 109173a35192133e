import json
import subprocess

import anthropic
import httpx
import openai
import pytest

from benchmarks.harness.servers import BIN
from cluster.config import DEFAULT_MODEL as MODEL
from tests.cluster.real.requests import CITY, QUESTION, WEATHER

pytestmark = pytest.mark.engine


def chat(client, **options):
    options = {"max_tokens": 12, "temperature": 0} | options
    return client.chat.completions.create(model=MODEL, messages=QUESTION, **options)


def test_a_streamed_answer_makes_sense_and_equals_the_whole_one(client):
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True})
    whole = chat(client)
    assert "Paris" in whole.choices[0].message.content
    assert (
        "".join(c.choices[0].delta.content or "" for c in chunks)
        == whole.choices[0].message.content
    )
    assert last.usage.completion_tokens == whole.usage.completion_tokens


def test_choices_differ_and_a_seed_repeats_them(client):
    first, again = (
        [choice.message.content for choice in chat(client, n=3, temperature=2, seed=5).choices]
        for _ in range(2)
    )
    assert first == again and len(set(first)) == 3


def test_several_prompts_with_a_stop_string(client, server):
    cancelled = server.metric("paceline_requests_total", outcome="cancelled")
    completion = client.completions.create(
        model=MODEL,
        prompt=["1, 2, 3,", "a, b, c,"],
        max_tokens=500,
        temperature=0,
        stop=[" 6", " f"],
    )
    assert [choice.text for choice in completion.choices] == [" 4, 5,", " d, e,"]
    assert server.metric("paceline_requests_total", outcome="cancelled") == cancelled


def test_a_json_schema_and_a_named_tool_are_obeyed(client):
    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    content = chat(client, response_format=schema, max_tokens=60).choices[0].message.content
    assert json.loads(content).keys() == {"city"}
    (call,) = chat(client, max_tokens=60, **WEATHER).choices[0].message.tool_calls
    assert call.function.name == "weather"
    assert json.loads(call.function.arguments).keys() == {"city"}


def test_the_responses_api(client):
    request = {"model": MODEL, "input": QUESTION, "max_output_tokens": 12, "temperature": 0}
    events = client.responses.create(stream=True, **request)
    streamed = "".join(e.delta for e in events if e.type == "response.output_text.delta")
    assert "Paris" in streamed and streamed == client.responses.create(**request).output_text


def test_the_messages_api(server):
    client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    request = {"model": MODEL, "messages": QUESTION}
    greedy = {"max_tokens": 12, "extra_body": {"temperature": 0}}
    message = client.messages.create(**request, **greedy)
    with client.messages.stream(**request, **greedy) as stream:
        assert "".join(stream.text_stream) == message.content[0].text
    assert "Paris" in message.content[0].text
    assert client.messages.count_tokens(**request).input_tokens > 10


def test_models_tokenize_and_detokenize(client, server):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [(MODEL, 4096)]
    tokens = httpx.post(f"{server.url}/tokenize", json={"prompt": "héllo"}).json()["tokens"]
    assert (
        httpx.post(f"{server.url}/detokenize", json={"tokens": tokens}).json()["prompt"] == "héllo"
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompt": [5] * 4097}, "4096"),
        ({"prompt": "a", "logit_bias": {"9999999": 1}}, "logit_bias"),
        ({"prompt": [9_999_999]}, "vocabulary"),
    ],
)
def test_a_refusal_is_a_status_even_on_a_stream(client, options, cause, stream):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.completions.create(model=MODEL, stream=stream, **options)


def test_status_shows_each_replica(server):
    def status(*flags):
        command = [BIN / "paceline", "status", "--url", server.url, *flags]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    replicas = json.loads(status("--json"))["replicas"]
    table = status()
    assert [(r["state"], r["device"]) for r in replicas] == [("ready", "cpu")] * 2
    assert all(replica["id"] in table for replica in replicas)


def test_disable_log_stats_hides_vllm_s_metrics_and_keeps_ours(client, server):
    chat(client)
    assert server.metric("paceline_prefill_tokens_total") > 0
    assert "vllm:" not in server.get("/metrics").text


def test_every_socket_is_on_loopback(server):
    sockets = [s for process in server.processes() for s in process.net_connections("inet")]
    addresses = {end.ip for s in sockets for end in (s.laddr, s.raddr) if end}
    assert sum(s.status == "LISTEN" for s in sockets) > 5
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
