"""Clients that leave, dawdle, or send what they should not."""

import asyncio
import json
import random
import socket
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.harness.client import connect
from benchmarks.harness.servers import wait_for
from tests.cluster.modelled.setup import KEYS
from tests.streams import assert_whole, fresh, start

pytestmark = pytest.mark.engine

GAUGES = (
    "paceline_open_streams",
    "paceline_queued_requests",
    "paceline_queued_tokens",
    "paceline_replica_running_requests",
    "paceline_replica_backlog_tokens",
    "paceline_replica_reserved_blocks",
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "vllm:kv_cache_usage_perc",
)


def post(server, path="/v1/completions", key=KEYS["alice"], **options):
    return httpx.post(server.url + path, headers={"Authorization": f"Bearer {key}"}, **options)


def actor_logs(server):
    """Straight from the files that the actors write, which Ray relays only after a delay."""
    paths = {file.path for process in server.processes() for file in process.open_files()}
    logs = [Path(path) for path in paths if path.endswith((".out", ".err", ".log"))]
    return "".join(log.read_text(errors="replace") for log in logs)


def test_a_thousand_clients_leave_at_random_and_nothing_of_them_remains(server):
    chance = random.Random(0)

    async def leave(session, turns):
        stream = fresh(chance.choice([10, 100, 2000]), 50_000)
        options = chance.choice(
            [{}, {}, {"n": 2, "temperature": 1}, {"stream": False, "stream_options": None}]
        )
        # Some go by the clock, wherever they have got to, and some in the middle of their answer.
        tokens = 0 if "stream" in options else chance.choice([0, 1, 3])
        async with turns:
            running = asyncio.create_task(stream.run(session, **options))
            await asyncio.sleep(chance.uniform(0, 0.5))
            while len(stream.tokens) < tokens and not running.done():  # noqa: ASYNC110
                await asyncio.sleep(0.02)
            assert running.cancel(), stream.error

    async def scenario():
        turns = asyncio.Semaphore(60)
        async with connect(server.url, server.api_key) as session:
            await asyncio.gather(*(leave(session, turns) for _ in range(1000)))

    cancelled = server.metric("paceline_requests_total", outcome="cancelled")
    asyncio.run(scenario())
    wait_for(lambda: not any(server.metric(gauge) for gauge in GAUGES))
    assert server.metric("paceline_requests_total", outcome="cancelled") > cancelled + 300
    assert all(r["free_blocks"] == r["total_blocks"] for r in server.cluster()["replicas"])


def test_a_client_that_reads_nothing_holds_up_neither_the_engine_nor_others(server):
    # Each choice's first chunk repeats the prompt, which is more than the sockets between hold.
    request = {"prompt": fresh(20_000, 0).prompt, "max_tokens": 30, "n": 48, "stream": True}
    body = json.dumps(request | {"return_token_ids": True, "echo": True})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {server.api_key}\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"

    async def others():
        async with connect(server.url, server.api_key) as session:
            assert_whole(await start([fresh(10, 10) for _ in range(8)], session))

    generated = server.metric("vllm:generation_tokens_total")
    with socket.socket() as idler:
        idler.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        idler.connect(("127.0.0.1", httpx.URL(server.url).port))
        idler.sendall((head + body).encode())
        wait_for(lambda: server.metric("vllm:generation_tokens_total") == generated + 48 * 30)
        asyncio.run(others())


def test_the_configured_keys_and_limits_reach_the_gateways(server):
    """tests/actors/gateway/test_http.py has each route and limit."""
    assert httpx.get(f"{server.url}/health").is_success
    assert post(server, "/tokenize", key="guess", json={"prompt": "a"}).status_code == 401
    assert post(server, "/tokenize", key=KEYS["bob"], json={"prompt": "a"}).status_code == 200
    assert post(server, json={"prompt": "a" * 2_000_000}).status_code == 413


def test_what_clients_send_reaches_neither_the_logs_nor_the_metrics(server):
    word = "zanzibar"
    headers = {"Authorization": f"Bearer {KEYS['bob']}", "X-Tenant": word, "X-Request-Id": word}
    for path, body in (
        ("/v1/completions", {"prompt": word, "max_tokens": 2, "user": word}),
        ("/v1/completions", {"prompt": word, "temperature": word}),
        ("/v1/completions", {"prompt": "a", "model": word}),
        ("/v1/completions", {"prompt": "a", "max_tokens": 1, word: word}),
        ("/v1/completions", {"prompt": "a", "structured_outputs": {"grammar": f"root ::= {word}"}}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": [{"type": word}]}]}),
        ("/v1/messages", {"model": word, "max_tokens": 1, "messages": [{"role": word}]}),
        (f"/{word}", {}),
    ):
        assert httpx.post(server.url + path, json=body, headers=headers).status_code < 500
    recorded = server.get("/metrics").text + actor_logs(server)
    assert "V1 LLM engine" in recorded
    assert not [secret for secret in (word, *KEYS.values()) if secret in recorded]


def test_each_series_appears_once_from_any_gateway(server):
    pages = []
    for _ in range(8):
        families = list(text_string_to_metric_families(server.get("/metrics").text))
        series = [(s.name, *sorted(s.labels.items())) for f in families for s in f.samples]
        assert len({family.name for family in families}) == len(families)
        assert len(set(series)) == len(series)
        pages.append(set(series))
    assert all(page == pages[0] for page in pages)
    assert sum(name == "vllm:num_requests_running" for name, *_ in pages[0]) == 4
    assert sum(name == "vllm:generation_tokens_total" for name, *_ in pages[0]) == 2
