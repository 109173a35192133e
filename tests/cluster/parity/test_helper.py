"""The life of a gateway's helper process, which takes the heavy requests."""

import json

import psutil
import pytest

from benchmarks.harness.modelled_tokens import answer
from benchmarks.harness.servers import wait_for
from tests.streams import fresh

pytestmark = pytest.mark.engine


def heavy_stream(prompt, length):
    body = {"prompt": prompt, "max_tokens": length, "temperature": 0, "ignore_eos": True}
    return body | {"stream": True, "return_token_ids": True, "padding": "a b" * 400_000}


def helpers(ours):
    (gateway,) = ours.client.get("/cluster").json()["gateways"]
    return [p for child in psutil.Process(gateway["pid"]).children() for p in child.children()]


def metric(ours, name):
    lines = ours.client.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{"))


def events(lines):
    return (json.loads(line[6:]) for line in lines if line.startswith("data: {"))


def test_a_heavy_stream_is_whole_and_counted_and_then_its_process_and_memory_go(ours):
    prompt, before = fresh(50, 0).prompt, metric(ours, "vllm:generation_tokens_total")
    with ours.client.stream("POST", "/v1/completions", json=heavy_stream(prompt, 40)) as response:
        tokens = [t for e in events(response.iter_lines()) for t in e["choices"][0]["token_ids"]]
    assert tokens == answer(prompt, 40) and len(helpers(ours)) == 1
    wait_for(lambda: metric(ours, "vllm:generation_tokens_total") == before + 40)
    wait_for(lambda: not helpers(ours))
    assert metric(ours, "paceline_gateway_memory_ratio") == 0


def test_a_heavy_stream_whose_client_leaves_stops_running(ours):
    before = metric(ours, "paceline_requests_total")
    with ours.client.stream("POST", "/v1/completions", json=heavy_stream([5], 30_000)) as response:
        next(events(response.iter_lines()))
    wait_for(lambda: metric(ours, "paceline_requests_total") == before + 1, 30)
    wait_for(lambda: not ours.client.get("/cluster").json()["replicas"][0]["running"], 30)


def test_the_helper_s_death_ends_its_streams_in_an_error_and_the_next_gets_a_new_one(ours):
    with ours.client.stream("POST", "/v1/completions", json=heavy_stream([5], 30_000)) as response:
        stream = events(response.iter_lines())
        next(stream)
        helpers(ours)[0].kill()
        *_, last = stream
    assert last["error"]["code"] == 503
    assert "[DONE]" in ours.client.post("/v1/completions", json=heavy_stream([5], 2)).text
    assert metric(ours, "paceline_open_streams") == 0
