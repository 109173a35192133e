import asyncio
import json
import re
import subprocess

import httpx
import pytest

from benchmarks.harness.client import connect
from benchmarks.harness.modelled_tokens import answer
from benchmarks.harness.servers import BIN, http_get, wait_for
from tests.cluster.modelled.setup import KEYS
from tests.manual.pages import Page
from tests.streams import assert_whole, fresh, start, until

pytestmark = pytest.mark.engine


def post(server, route, body, key="alice", **headers):
    headers["x-api-key"] = KEYS[key]
    return httpx.post(server.url + route, json=body, headers=headers, timeout=120, trust_env=False)


def logged(server, response_id):
    def lines():
        return [json.loads(text) for text in server.request_log.read_text().split("\n")[:-1]]

    (line,) = wait_for(lambda: [line for line in lines() if line["id"] == response_id], 30)
    return line


def test_chat_overtakes_a_batch_that_fills_the_fleet_and_a_killed_batch_carries_on(
    server, tmp_path
):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    prompts = {str(n): fresh(8000, 0).prompt for n in range(120)}
    with source.open("w") as file:
        for name, prompt in prompts.items():
            body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "return_token_ids": True}
            print(
                json.dumps({"custom_id": name, "url": "/v1/completions", "body": body}), file=file
            )
    command = [BIN / "paceline", "batch", source, "--output", output, "--url", server.url]
    command += ["--api-key", server.api_key]

    async def chat():
        async with connect(server.url, server.api_key) as session:
            await until(lambda: all(r["best_effort"] for r in server.cluster()["replicas"]))
            await until(lambda: server.cluster()["admission"]["queued_best_effort"] > 60)
            assert_whole(await start([fresh(500, 5) for _ in range(4)], session))

    with subprocess.Popen(command) as job:
        try:
            asyncio.run(chat())
            assert server.cluster()["admission"]["queued_best_effort"] > 0
            wait_for(lambda: output.stat().st_size)
        finally:
            job.kill()
    assert output.read_text().count("\n") < len(prompts)
    subprocess.run(command, check=True)
    answers = [json.loads(text) for text in output.read_text().splitlines()]
    tokens = [(a["custom_id"], a["response"]["body"]["choices"][0]["token_ids"]) for a in answers]
    assert sorted(tokens) == sorted((name, answer(prompt, 4)) for name, prompt in prompts.items())
    assert server.metric("paceline_requests_total", outcome="done") >= len(prompts)
    assert server.metric("paceline_first_token_seconds_count", **{"class": "flex"}) == 0


def test_a_key_s_tokens_a_minute_hold_across_gateways(server):
    def ask(tokens):
        body = {"prompt": fresh(tokens, 0).prompt, "max_tokens": 5, "ignore_eos": True}
        return post(server, "/v1/completions", body, "carol")

    first = ask(2900)
    assert first.headers["x-ratelimit-limit-tokens"] == "3000"
    assert int(first.headers["x-ratelimit-remaining-tokens"]) < 2000
    refusals = [ask(2900) for _ in range(12)]
    assert {refusal.status_code for refusal in refusals} == {429}
    assert 1 <= int(refusals[0].headers["Retry-After"]) <= 57
    usage = {"tenant": "carol", "kind": "completion"}
    assert server.metric("paceline_tenant_tokens_total", **usage) == 5

    def tenants_shown_to(key):
        page = http_get(f"{server.url}/metrics", headers={"x-api-key": key}).text
        assert "paceline_requests_total" in page
        return set(re.findall(r'tenant="(.*?)"', page))

    everyone = {"key-alice", "key-BOB_KEY", "carol", "search", "ads", "key-OPS_KEY"}
    assert tenants_shown_to(KEYS["alice"]) == everyone
    assert (tenants_shown_to(KEYS["carol"]), tenants_shown_to("")) == ({"carol"}, set())


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "secret"}], "n": 2}),
        ("/v1/completions", {"prompt": ["secret", "another secret"]}),
        ("/v1/responses", {"input": "secret", "max_output_tokens": 3}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "secret"}]}),
    ],
)
def test_the_log_has_each_response_s_id_and_usage_and_none_of_its_text(server, route, body):
    model = server.get("/v1/models").json()["data"][0]["id"]
    body = body | {"model": model, "max_tokens": 3}
    response = post(server, route, body, **{"X-Service-Class": "agent"}).json()
    line, usage = logged(server, response["id"]), response["usage"]
    assert (line["class"], line["tenant"], line["model"]) == ("agent", "key-alice", model)
    # Anthropic's format counts the cached part of a prompt apart.
    cached = "cache_read_input_tokens", "cache_creation_input_tokens"
    parts = "prompt_tokens", "input_tokens", *cached
    assert line["prompt_tokens"] == sum(usage.get(part, 0) for part in parts)
    assert line["completion_tokens"] == usage.get("completion_tokens", usage.get("output_tokens"))
    assert line["replica"] in [replica["id"] for replica in server.cluster()["replicas"]]
    assert "secret" not in server.request_log.read_text()


def test_the_choices_of_a_prompt_are_prefilled_on_one_replica(server):
    before = server.metric("paceline_prefill_tokens_total")
    body = {"prompt": fresh(6000, 0).prompt, "max_tokens": 2, "n": 8}
    assert len(post(server, "/v1/completions", body).json()["choices"]) == 8
    assert server.metric("paceline_prefill_tokens_total") - before < 6000 + 8 * 128


def test_time_in_the_queue_is_in_vllm_s_own_figures(server):
    async def scenario():
        async with connect(server.url, server.api_key) as session:
            body = {"prompt": fresh(10_000, 0).prompt, "max_tokens": 1, "priority": 9}
            flood = start([fresh(10_000, 1) for _ in range(40)], session)
            await until(lambda: server.metric("vllm:num_requests_waiting") > 20)
            response = await asyncio.to_thread(post, server, "/v1/completions", body)
            await flood
        return response.json()

    names = "vllm:request_queue_time_seconds_sum", "paceline_queue_wait_seconds_sum"
    before = [server.metric(name) for name in names]
    response = asyncio.run(scenario())
    theirs, ours = (server.metric(name) - was for name, was in zip(names, before, strict=True))
    line = logged(server, response["id"])
    assert theirs >= ours > 0
    assert response["metrics"]["queue_time_ms"] == pytest.approx(line["queue_ms"], abs=1)
    assert line["queue_ms"] > line["first_token_ms"] / 4


def test_the_manual_s_page_shares_a_fleet_between_teams(server, tmp_path):
    Page("share").follow(tmp_path, url=server.url, needs=["curl", "jq"])
