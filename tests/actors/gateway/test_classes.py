"""How a request gets its class, and what the gateway records of it."""

import asyncio
import json
import logging
import resource
import threading
from types import SimpleNamespace

import httpx
import pytest
from prometheus_client import CollectorRegistry
from starlette.responses import JSONResponse

from actors.api.caller import CALLER, Caller, StreamAccount
from actors.config.settings import ApiKey, StartupError
from actors.gateway import accounts, request_log
from actors.gateway.accounts import Accounts
from actors.gateway.request_log import RequestLog
from cluster.planning.traces.reader import read_trace
from scheduler.targets import Pace, ServiceClass, Targets
from tests.actors.gateway.support import http_app

TARGETS = Targets(classes={"agent": ServiceClass(120), "nightly": ServiceClass(best_effort=True)})
KEYS = [ApiKey(key="any"), ApiKey(key="jobs", classes=["nightly", "agent"])]


async def echo_class(*asgi):
    await JSONResponse([CALLER.get().service_class, CALLER.get().best_effort])(*asgi)


def post(key, header=None, sinks=(), **body):
    async def request():
        transport = httpx.ASGITransport(http_app(echo_class, KEYS, TARGETS, sinks))
        headers = {"x-api-key": key} | ({"X-Service-Class": header} if header else {})
        async with httpx.AsyncClient(transport=transport, base_url="http://gateway") as client:
            return await client.post("/v1/completions", json=body, headers=headers)

    return asyncio.run(request())


@pytest.mark.parametrize(
    ("key", "header", "tier", "expected"),
    [
        ("any", None, "auto", ["default", False]),
        ("any", None, "flex", ["flex", True]),
        ("any", "agent", "flex", ["agent", False]),
        ("jobs", None, None, ["nightly", True]),
        ("jobs", "agent", None, ["agent", False]),
    ],
)
def test_the_class_comes_from_the_header_the_tier_or_the_key(key, header, tier, expected):
    assert post(key, header, service_tier=tier).json() == expected


@pytest.mark.parametrize(
    ("key", "header", "status", "names"),
    [("any", "gold", 400, "default, agent, nightly, flex"), ("jobs", "default", 403, "nightly")],
)
def test_a_class_that_cannot_be_used_is_refused_and_recorded(key, header, status, names):
    records = []
    response = post(key, header, [lambda record, _: records.append(record)])
    assert response.status_code == status and names in response.text
    assert [(record.status, record.outcome) for record in records] == [(status, "refused")]


def served(tenant, *outcomes):
    paces = [Pace(0, first_ms=80, gaps=9, worst_gap_ms=30 + n) for n in range(len(outcomes))]
    streams = [
        StreamAccount(pace, 0, 48, 10, 50, "w", 0, o)
        for pace, o in zip(paces, outcomes, strict=True)
    ]
    streams[0].prompt_tokens = 100
    return Caller(tenant, streams=streams, admitted=True)


def close(books, caller):
    books.close(caller, 0, 200, SimpleNamespace(request_id="cmpl-1", final_usage_info=None), {})


def test_tenants_that_only_a_header_names_share_a_label_once_there_are_many():
    registry = CollectorRegistry()
    books = Accounts("model", ["listed"], registry)
    for tenant in [*map(str, range(accounts.MOST_UNLISTED_TENANTS + 50)), "listed"]:
        close(books, served(tenant, "good"))

    def prompt_tokens(tenant):
        labels = {"tenant": tenant, "kind": "prompt"}
        return registry.get_sample_value("paceline_tenant_tokens_total", labels)

    assert [prompt_tokens(t) for t in ("listed", "0", "149", "other")] == [100, 100, None, 5000]


def test_the_log_has_a_line_for_each_request_and_the_planner_replays_it(tmp_path):
    async def scenario():
        log = RequestLog(path, CollectorRegistry())
        books = Accounts("model", [], CollectorRegistry(), [log.add])
        close(books, served('line\nbreak "', "good", "late"))
        await asyncio.sleep(0.01)
        close(books, served("b", "good"))
        books.close(Caller(), 0, 429, None, {})
        await log.flush()

    path = tmp_path / "requests.jsonl"
    asyncio.run(scenario())
    first, _, refused = map(json.loads, path.read_text().splitlines())
    expected = {"id": "cmpl-1", "tenant": 'line\nbreak "', "class": "default", "outcome": "late"}
    expected |= {"prompt_tokens": 100, "cached_tokens": 48, "completion_tokens": 20}
    expected |= {"queue_ms": 50, "first_token_ms": 80, "worst_gap_ms": 31, "version": 1}
    assert first.items() >= expected.items() and refused["outcome"] == "refused"
    replayed = read_trace(path).workload.requests
    assert sorted((r.output_tokens, r.cached_tokens) for r in replayed) == [(10, 48), (20, 48)]


def test_a_stuck_disk_holds_nothing_up_and_costs_a_bounded_buffer(tmp_path, monkeypatch):
    path, registry, unstuck = tmp_path / "log", CollectorRegistry(), threading.Event()
    append = RequestLog._append
    monkeypatch.setattr(RequestLog, "_append", lambda *call: unstuck.wait() and append(*call))
    monkeypatch.setattr(request_log, "MOST_PENDING_BYTES", 5000)

    async def scenario():
        log = RequestLog(path, registry)
        books, writing = (
            Accounts("m", [], CollectorRegistry(), [log.add]),
            asyncio.create_task(log.run()),
        )
        for _ in range(100):
            close(books, served("a", "good"))
            await asyncio.sleep(0)
        unstuck.set()
        await log.flush()
        writing.cancel()

    asyncio.run(scenario())
    dropped = registry.get_sample_value("paceline_request_log_dropped_total")
    assert 0 < path.stat().st_size <= 5000
    assert len(path.read_text().splitlines()) + dropped == 100


def test_a_log_that_fills_its_disk_and_is_rotated_has_whole_lines_or_counts_them(tmp_path):
    path, registry = tmp_path / "log", CollectorRegistry()
    path.write_text('{"cut short')
    roomy = resource.getrlimit(resource.RLIMIT_FSIZE)

    async def scenario():
        log = RequestLog(path, registry)
        books = Accounts("m", [], CollectorRegistry(), [log.add])
        for _ in range(10):
            close(books, served("a", "good"))
        await log._write()
        path.rename(tmp_path / "log.1")
        await log.flush()

    logging.disable()  # The limit holds for pytest's own files too.
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, roomy[1]))
    try:
        asyncio.run(scenario())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, roomy)
        logging.disable(logging.NOTSET)
    _, *before = (tmp_path / "log.1").read_text().splitlines()
    lines = [json.loads(line) for line in before + path.read_text().splitlines()]
    dropped = registry.get_sample_value("paceline_request_log_dropped_total")
    assert 0 < len(before) < len(lines) == 10 - dropped < 10


def test_a_log_that_cannot_be_written_stops_the_start(tmp_path):
    with pytest.raises(StartupError, match="No such file"):
        RequestLog(tmp_path / "missing" / "log", CollectorRegistry())
