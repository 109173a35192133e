"""Thousands of waiting requests can be refused at once, so each refusal has to be cheap."""

import asyncio
import gc
import logging
import weakref

import httpx
import pytest

from actors.api.caller import CALLER
from actors.api.errors import ApiError
from actors.engine.frontend.remote_core import FAILURES_PER_TURN, RemoteCore
from benchmarks.harness.servers import wait_for
from tests.actors.in_process import in_a_loop

pytestmark = pytest.mark.engine


@in_a_loop
async def test_many_failures_reach_vllm_in_order_and_a_few_in_each_turn():
    core, ids, ended = RemoteCore(None), [str(n) for n in range(99)], []
    for job_id in ids:
        core.fail(job_id, ApiError(429, "Later."))
    for _ in ids:
        await asyncio.sleep(0)
        before = len(ended)
        while not core._outputs.empty():
            ended += [output.request_id for output in core._outputs.get_nowait().outputs]
        assert len(ended) - before <= FAILURES_PER_TURN
    assert ended == ids


def refuse(server, monkeypatch, status):
    """Sends a request that ends in this status. Returns references to what was kept for it."""
    states = []

    def start(job):
        outputs = server.api._engine.output_processor.request_states[job.id].queue
        states.extend(map(weakref.ref, (outputs, CALLER.get())))
        CALLER.get().error = error = ApiError(status, "No.")
        server.line.core.fail(job.id, error)

    monkeypatch.setattr(server.line, "start", start)
    body = {"prompt": "a", "stream": True}
    assert httpx.post(f"{server.url}/v1/completions", json=body, timeout=None).status_code == status
    return states


@pytest.mark.parametrize(("status", "logged"), [(429, False), (503, False), (500, True)])
def test_only_a_failure_is_logged(server, monkeypatch, status, logged):
    records = []
    monkeypatch.setattr(logging.getLogger("vllm").handlers[0], "emit", records.append)
    refuse(server, monkeypatch, status)
    assert any(record.levelno >= logging.ERROR for record in records) == logged


def test_a_refused_request_is_freed_without_a_scan_for_garbage(server, monkeypatch):
    logging.disable()  # pytest keeps each log record, and with it the traceback.
    gc.disable()
    try:
        states = refuse(server, monkeypatch, 429)
        wait_for(lambda: all(state() is None for state in states), 30)
    finally:
        logging.disable(logging.NOTSET)
        gc.enable()
