"""No queue of vLLM's lets a prompt start outside the plan."""

import pytest
from vllm.v1.core.sched.request_queue import RequestQueue

from actors.engine.core.waiting import QUEUES
from benchmarks.harness.engines import ModelledEngine
from tests.actors.engine.harness import finish, prompt

pytestmark = pytest.mark.engine


def test_every_queue_of_vllm_s_is_known():
    scheduler = ModelledEngine(paced=False).scheduler
    queues = {name for name, value in vars(scheduler).items() if isinstance(value, RequestQueue)}
    assert queues == set(QUEUES)


@pytest.mark.parametrize("limit", ["--max-num-inflight-kv-loads", "--max-async-kv-loads-per-step"])
def test_prompts_under_a_limit_on_kv_loads_are_reported_and_paced(limit):
    engine = ModelledEngine("--kv-offloading-size", "1", limit, "1", gap_ms=30, kv_tokens=40_000)
    engine.scheduler.connector.may_load_async = lambda _: True  # A connector may say so of any.
    engine.add("stream", prompt(0, 50), 200)
    for _ in range(5):
        engine.step()
    steps = engine.record_device_steps()
    for index in (1, 2):
        engine.add(f"long-{index}", prompt(index, 6000), 1)
    assert len(engine.scheduler.async_kv_waiting) == 2
    assert engine.scheduler.report().backlog_tokens == 12_000

    assert len(finish(engine)) == 3
    assert max(step.elapsed_ms for step in steps) <= 30
