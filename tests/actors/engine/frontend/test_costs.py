"""What a request may cost a gateway or an engine, through vLLM's real routes."""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from vllm.v1.worker.cpu import logits_processors
from vllm.v1.worker.gpu.sample import logit_bias

from actors.engine.frontend import costs, grammars
from benchmarks.harness.servers import modelled_flags, wait_for
from tests.actors.engine.local import local_server

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def server():
    with local_server(
        *modelled_flags(instant=True, host_ms=0), memory_bytes=32 << 20, grammar_s=1
    ) as running:
        yield running


def post(server, path="/v1/completions", **body):
    return httpx.post(server.url + path, json=body, timeout=None, trust_env=False)


def unanswered(server, body):
    """The connection of a client that has sent a completion request. Closing it abandons that."""
    client = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))
    text = json.dumps(body)
    head = "POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Type: application/json"
    client.sendall(f"{head}\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode())
    return client


def test_the_sampler_s_widths_are_vllm_s():
    for runner in logit_bias, logits_processors:
        assert runner.MAX_NUM_LOGIT_BIAS_TOKENS == costs.MOST_BIASED_TOKENS
        assert runner.MAX_NUM_ALLOWED_TOKEN_IDS == costs.MOST_BIASED_TOKENS
        assert runner.MAX_NUM_STOP_TOKEN_IDS == costs.MOST_STOP_TOKENS


def strings(count, required=False):
    properties = {f"key_{n}": {"type": "string"} for n in range(count)}
    return {"type": "object", "properties": properties, "required": [*properties] * required}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "status", "named"),
    [
        ({"logit_bias": dict.fromkeys(range(1025), 1), "n": 3}, 400, "logit_bias"),
        ({"allowed_token_ids": list(range(1025))}, 400, "allowed_token_ids"),
        ({"stop_token_ids": list(range(10, 138)), "min_tokens": 1}, 400, "stop_token_ids"),
        ({"structured_outputs": {"json": strings(5000)}}, 400, "grammar_properties"),
        ({"structured_outputs": {"choice": ["a" * 2_000_000]}}, 400, "grammar_bytes"),
        ({"logprobs": 20, "max_tokens": 1000, "n": 4}, 413, "logprobs"),
        ({"prompt": "word " * 100_000}, 413, "tokenizing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_past_a_limit_the_answer_names_it(server, fields, status, named, stream):
    response = post(server, **{"prompt": "a", "stream": stream} | fields)
    assert response.status_code == status and named in response.json()["error"]["message"]
    assert post(server, prompt="a", logit_bias=dict.fromkeys(range(1024), 1)).is_success


def test_choices_share_one_encoded_prompt_and_keep_their_own_seeds(server):
    assert post(server, prompt=["a", "b"], n=3, seed=5).is_success
    jobs = sorted(server.line.started[-6:], key=lambda job: job.prompt_id)
    assert [job.seed for job in jobs] == [5, 6, 7] * 2
    assert len({id(job.request) for job in jobs}) == 2


def test_beam_search_is_charged_only_for_the_prompts_that_are_running(server):
    body = {"prompt": [5] * 20_000, "use_beam_search": True, "n": 2, "max_tokens": 40}
    assert post(server, **body).is_success


def test_an_id_that_a_client_chose_aborts_nobody(server, monkeypatch):
    waiting, states = [], server.api._engine.output_processor.request_states
    monkeypatch.setattr(server.line, "start", waiting.append)
    with unanswered(server, {"prompt": "a", "request_id": "same"}):
        (job,) = wait_for(lambda: waiting)
        server.portal.call(server.api._engine.abort, job.prompt_id)
        assert job.id in states
    wait_for(lambda: job.id not in states)


def test_a_slow_grammar_is_refused_and_an_abandoned_one_stops_costing(server):
    def trials():
        children = (child for child in psutil.Process().children() if child.status() != "zombie")
        return [child for child in children if str(grammars.TRIAL) in child.cmdline()]

    started = len(server.line.started)
    body = {"prompt": "a", "stream": True, "structured_outputs": {"regex": "[a-z]?" * 400}}
    refused = post(server, **body)
    assert refused.status_code == 400 and "grammar_s" in refused.text

    with unanswered(server, body | {"structured_outputs": {"regex": "[a-z]?" * 500}}):
        (trial,) = wait_for(trials)
    wait_for(lambda: not trial.is_running())
    assert len(server.api._engine._grammars._verdicts) == 1
    assert len(server.line.started) == started


def test_an_engine_never_compiles_a_queued_grammar_whose_client_has_left(server, monkeypatch):
    engine = server.line._loop._core
    compiler, may_finish, compiled = ThreadPoolExecutor(1), threading.Event(), []
    monkeypatch.setattr(engine.structured_output_manager, "executor", compiler)
    monkeypatch.setattr(
        engine.structured_output_manager, "_create_grammar", lambda *job: compiled.append(job)
    )
    with compiler:
        compiler.submit(may_finish.wait, 60)
        with unanswered(server, {"prompt": "a", "structured_outputs": {"regex": "[ab]"}}):
            wait_for(lambda: engine.scheduler.requests)
        wait_for(lambda: not engine.scheduler.requests)
        may_finish.set()
    assert not compiled


def test_an_agent_s_hundred_tools_pass_with_no_trial_and_a_long_repeat_passes_one(server):
    tools = {"anyOf": [strings(20) for _ in range(100)]}
    for asked in {"json": tools}, {"regex": "[0-9]{1,200}"}:
        assert post(server, prompt="a", max_tokens=1, structured_outputs=asked).is_success


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": [[5] * 5, *[[6] * 400] * 10], "n": 2},
        {"prompt": ["a", "b c d"], "structured_outputs": {"regex": "[0-9]{1,200}"}},
        {"prompt": [[5] * 200, [6] * 30], "use_beam_search": True, "n": 3},
    ],
    ids=["choices", "after a trial", "beams"],
)
def test_a_request_s_first_stream_has_the_weight_that_its_usage_will_give(server, body):
    server.line.started.clear()
    usage, jobs = post(server, **body, max_tokens=4).json()["usage"], server.line.started
    assert {job.request_tokens for job in jobs} == {usage["prompt_tokens"]}
    assert sum(job.billed_tokens for job in jobs) == usage["prompt_tokens"]


@pytest.mark.parametrize("regex", ["[0-9]{1,200}", "[0-9"], ids=["right", "wrong"])
def test_a_trial_counts_only_the_compilation(regex):
    # Either takes a few milliseconds of CPU time, and Python's exit several hundred.
    assert asyncio.run(grammars._trial(json.dumps(["regex", regex, 0.2]).encode()))
