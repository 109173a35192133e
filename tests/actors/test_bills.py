"""A request's quota, its record and its tenant's metrics agree, over real links."""

from types import SimpleNamespace

import pytest

from actors.api.caller import Caller
from actors.api.errors import ApiError
from actors.gateway.accounts import Accounts
from scheduler.admission.queue import quotas
from scheduler.messages import Quota
from tests.actors.in_process import HARMFUL, InProcessCluster, in_a_loop, until

QUOTA = Quota("key", 3000)


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setattr(quotas, "MINUTE_MS", 1e15)  # Nothing is made up during a test.
    return InProcessCluster(monkeypatch)


def ask(gateway, name, *prompts, request=b""):
    caller = Caller("team", quota=QUOTA)
    for index, tokens in enumerate(prompts):
        gateway.ask(f"{name}-{index}", request, caller, tokens, sum(prompts))
    return caller


async def billed(cluster, gateway, caller, usage=None):
    """Ends the request. Gives its record's tokens, once the metrics and the quota agree."""
    for name in gateway.tokens:
        gateway.streams.stop(name, cancelled=True)
    records, registry = [], gateway.outcomes.registry
    accounts = Accounts("model", ["team"], registry, [lambda record, _: records.append(record)])
    accounts.close(caller, 0, 200, SimpleNamespace(request_id="", final_usage_info=usage), {})
    tokens = records[0].prompt_tokens, records[0].completion_tokens
    for kind, count in zip(("prompt", "completion"), tokens, strict=True):
        labels = {"tenant": "team", "kind": kind}
        assert registry.get_sample_value("paceline_tenant_tokens_total", labels) == count
    await until(lambda: spent(cluster) == sum(tokens))
    return tokens


def spent(cluster):
    bucket = cluster.admission._quotas._buckets.get(QUOTA.key)
    return round(bucket.owed) if bucket else 0


@pytest.mark.parametrize("has_admission", [True, False])
@in_a_loop
async def test_a_request_is_weighed_whole_before_any_of_it_runs(cluster, has_admission):
    (gateway,) = await cluster.start(workers=1)
    if not has_admission:
        await cluster.admission.stop()
        await until(lambda: gateway.streams.admission.link is None)
    too_large = ask(gateway, "too-large", 5, *[400] * 10)
    ask(gateway, "fits", 5, 2000)
    too_soon = ask(gateway, "too-soon", 5, 2000)
    await until(lambda: len(gateway.errors) == 13 and cluster.running() == [2])
    assert (too_large.error.status, too_soon.error.status) == (400, 429)
    assert "4,005" in too_large.error.message
    assert not too_large.admitted and not too_soon.admitted


@in_a_loop
async def test_a_stream_that_moves_pays_once_and_a_new_admission_actor_hears_of_it(cluster):
    (gateway,) = await cluster.start(workers=2)
    caller = ask(gateway, "moved", 700, 300)
    await cluster.step_until(lambda: all(gateway.tokens.values()))
    max(cluster.workers, key=lambda worker: len(worker.engine.runs)).engine.crash()
    await until(lambda: any(stream.failovers for stream in caller.streams))
    await cluster.admission.stop()
    await cluster.start_admission()
    await until(lambda: spent(cluster) >= 1000)
    await cluster.step_until(lambda: all(len(got) > 5 for got in gateway.tokens.values()))
    prompt_tokens, output_tokens = await billed(cluster, gateway, caller)
    assert (prompt_tokens, output_tokens) == (1000, sum(map(len, gateway.tokens.values())))


@in_a_loop
async def test_an_answered_request_costs_what_its_usage_says(cluster):
    (gateway,) = await cluster.start(workers=1)
    caller = ask(gateway, "stopped", 200)
    await cluster.step_until(lambda: len(gateway.tokens["stopped-0"]) > 5)
    usage = SimpleNamespace(prompt_tokens=200, completion_tokens=3)
    assert await billed(cluster, gateway, caller, usage) == (200, 3)


@in_a_loop
async def test_a_client_that_leaves_pays_for_the_prompts_that_were_sent(cluster):
    (gateway,) = await cluster.start(workers=1)
    caller = Caller("team", quota=QUOTA)
    gateway.ask("first", caller=caller, tokens=100, request_tokens=2500)
    await until(lambda: cluster.running() == [1] and spent(cluster) == 2500)
    gateway.ask("second", caller=caller, tokens=2400, request_tokens=2500)
    assert await billed(cluster, gateway, caller) == (100, 0)


@in_a_loop
async def test_a_request_that_the_cluster_fails_pays_for_no_unanswered_prompt(cluster):
    (gateway,) = await cluster.start(workers=4)
    caller = ask(gateway, "harmful", 1000, request=HARMFUL)
    await cluster.step_until(lambda: gateway.errors)
    assert spent(cluster) == 1000
    assert await billed(cluster, gateway, caller) == (0, 0)


@in_a_loop
async def test_requests_are_counted_over_all_gateways_and_past_a_new_admission_actor(monkeypatch):
    cluster = InProcessCluster(monkeypatch)
    first, second = await cluster.start(workers=1, gateways=2)

    async def count(gateway):
        caller = Caller(request_quota=Quota("key/requests", 3))
        await gateway.streams.request_counts.count(caller)
        return caller.requests_left

    assert [await count(gateway) for gateway in (first, second, first)] == [2, 1, 0]
    with pytest.raises(ApiError, match="requests_per_minute") as refused:
        await count(second)
    assert (refused.value.reason, refused.value.status) == ("rate_limited", 429)
    assert 15 < refused.value.retry_after_s <= 20

    await cluster.admission.stop()
    await until(lambda: not (first.streams.admission.link or second.streams.admission.link))
    assert await count(first) == 0  # By itself, it knows of two.
    await cluster.start_admission()
    await until(lambda: first.streams.admission.link and second.streams.admission.link)
    with pytest.raises(ApiError):
        await count(first)
