"""The actors' logic, over real links, with no cluster."""

import asyncio
from types import SimpleNamespace

import pytest

from actors.api.caller import Caller
from actors.common.background import Background
from actors.common.clock import now_ms
from actors.gateway.waking import wake_when_needed
from actors.worker.watchdog import Watchdog
from scheduler.admission.core import Admission
from scheduler.gateway.failover import Failover
from scheduler.gateway.groups import Group
from tests.actors.in_process import HARMFUL, InProcessCluster, in_a_loop, until


@pytest.fixture
def cluster(monkeypatch):
    return InProcessCluster(monkeypatch)


async def stream(cluster, gateway, tokens):
    """Steps until each stream has this many more tokens, and checks all that it has."""
    goals = {name: len(got) + tokens for name, got in gateway.tokens.items()}
    names = [name for name in goals if name != "harmful"]
    await cluster.step_until(lambda: all(len(gateway.tokens[n]) >= goals[n] for n in names))
    for name in names:
        assert gateway.tokens[name] == list(range(len(gateway.tokens[name])))
        assert name not in gateway.errors


async def busy_gateway(cluster, workers, streams=8):
    (gateway,) = await cluster.start(workers)
    for number in range(streams):
        gateway.ask(f"stream-{number}")
    await stream(cluster, gateway, 3)
    assert all(cluster.running())
    return gateway


@in_a_loop
async def test_a_request_that_waited_past_its_deadline_to_be_read_is_placed_as_late(cluster):
    (gateway,) = await cluster.start(1)
    for name, unread_ms in ("fresh", 0), ("stale", 30_000):
        gateway.ask(name, caller=(caller := Caller(unread_ms=unread_ms)))
        await stream(cluster, gateway, 1)
        pace = caller.streams[0].pace
        assert pace.due_ms - pace.arrived_ms < 10_000
        assert (pace.due_ms < now_ms() - 20_000) == (name == "stale")


def failovers(gateway):
    return gateway.outcomes.registry.get_sample_value("paceline_failovers_total")


@in_a_loop
async def test_when_an_engine_dies_its_streams_move_and_its_worker_fails_its_health_check(cluster):
    gateway = await busy_gateway(cluster, workers=2)
    victim, moved = cluster.workers[0], cluster.running()[0]
    victim.engine.crash()
    await stream(cluster, gateway, 3)
    assert (cluster.running(), failovers(gateway)) == ([0, 8], moved)
    with pytest.raises(RuntimeError, match="exited with status 70"):
        await victim.actor.check_health()
    await cluster.workers[1].actor.check_health()


@in_a_loop
async def test_a_stopping_worker_takes_no_new_request_and_then_hands_its_streams_over(cluster):
    gateway = await busy_gateway(cluster, workers=2)
    before = cluster.running()
    stopping = asyncio.create_task(cluster.workers[0].actor.stop())
    await until(lambda: cluster.reachable(gateway) == 1)
    gateway.ask("new")
    await until(lambda: cluster.running()[1] > before[1])
    await stopping
    await stream(cluster, gateway, 3)
    assert (cluster.running(), failovers(gateway)) == ([0, 9], before[0])


@pytest.mark.parametrize("towards_worker", [True, False])
@in_a_loop
async def test_a_gateway_cut_off_from_a_worker_uses_the_others_until_the_link_mends(
    cluster, towards_worker
):
    cut_off, other = await cluster.start(workers=2, gateways=2)
    pair = cut_off.endpoint.address, cluster.workers[0].address
    cluster.blocked.add(pair if towards_worker else pair[::-1])
    for number in range(8):
        cut_off.ask(f"stream-{number}")
    await stream(cluster, cut_off, 3)
    await until(lambda: cluster.running() == [0, 8])
    other.ask("other")
    await until(lambda: cluster.running() == [1, 8])
    cluster.blocked.clear()
    await until(lambda: cluster.reachable(cut_off) == 2)
    cut_off.ask("later")
    await until(lambda: cluster.running() == [2, 8])


@in_a_loop
async def test_a_harmful_request_is_given_up_and_streams_of_both_gateways_survive_it(cluster):
    gateways = await cluster.start(workers=4, gateways=2)
    for number in range(16):
        gateways[number % 2].ask(f"stream-{number}")
    await stream(cluster, gateways[0], 1)
    gateways[0].ask("harmful", HARMFUL)
    await cluster.step_until(lambda: gateways[0].errors)
    error = gateways[0].errors["harmful"]
    assert (error.status, error.message[:14]) == (500, "3 workers died")
    assert error.headers == {"x-should-retry": "false"}
    for gateway in gateways:
        await stream(cluster, gateway, 3)
    assert sorted(cluster.running()) == [0, 0, 0, 16]


@in_a_loop
async def test_streams_outlive_admission_and_the_next_actor_learns_the_cluster_again(cluster):
    gateway = await busy_gateway(cluster, workers=2)
    await cluster.admission.stop()
    await until(lambda: gateway.streams.admission.link is None)
    gateway.ask("unadmitted")
    await stream(cluster, gateway, 3)
    await cluster.start_admission()

    def running():
        models = cluster.admission._models.values()
        return sum(r.report.running for model in models for r in model.core.ranks())

    await until(lambda: running() == 9)
    assert failovers(gateway) == 0


@in_a_loop
async def test_a_long_stream_wakes_the_large_group_and_outlives_its_only_worker(cluster):
    async def wake():
        await cluster.start_worker("large", 131_072)
        await asyncio.Event().wait()

    cluster.groups = [Group("default", 4096), Group("large", 131_072, may_sleep=True)]
    gateway = await busy_gateway(cluster, workers=1, streams=1)
    assert [engine.max_model_len for engine in gateway.streams.engines] == [131_072]
    handles = {"large": SimpleNamespace(wake=SimpleNamespace(remote=wake))}
    waking = wake_when_needed(handles, gateway.streams.groups_to_wake)
    gateway.background.start("waking", waking)
    gateway.ask("long", tokens=20_000)
    await stream(cluster, gateway, 3)
    cluster.workers[1].engine.crash()
    await until(lambda: cluster.reachable(gateway) == 1)
    await cluster.start_worker("large", 131_072)
    await stream(cluster, gateway, 3)
    assert cluster.running()[0] == 1


@in_a_loop
async def test_a_request_ends_in_its_engine_when_its_client_or_its_gateway_goes(cluster):
    gateway = await busy_gateway(cluster, workers=1)
    gateway.streams.stop("stream-0", cancelled=True)
    await until(lambda: cluster.running() == [7])
    gateway.background.stop()
    await gateway.endpoint.close()
    await until(lambda: cluster.running() == [0])


@pytest.mark.parametrize(
    ("owner", "method", "actor"),
    [
        (Admission, "renew_grants", "admission"),
        (Admission, "decide", "admission"),
        (Watchdog, "stalled", "worker"),
        (Watchdog, "feed", "worker"),
        (Failover, "tick", "gateway"),
    ],
)
@in_a_loop
async def test_an_exception_in_background_work_fails_the_health_check(
    cluster, monkeypatch, owner, method, actor
):
    gateway = await busy_gateway(cluster, workers=1, streams=1)
    backgrounds = {
        "admission": cluster.admission._background,
        "worker": cluster.workers[0].actor._role.background,
        "gateway": gateway.background,
    }
    monkeypatch.setattr(owner, method, lambda *_: 1 / 0)
    gateway.ask("another")
    await until(lambda: backgrounds[actor].failure)
    assert [name for name, background in backgrounds.items() if background.failure] == [actor]
    if actor != "gateway":
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            await (
                cluster.admission if actor == "admission" else cluster.workers[0].actor
            ).check_health()


@in_a_loop
async def test_background_work_may_neither_return_nor_be_cancelled_except_by_stop():
    async def failure(end):
        background, work = Background(), asyncio.get_running_loop().create_future()
        background.start("timer", work)
        end(background, work)
        await asyncio.sleep(0)
        return background.failure

    assert await failure(lambda _, work: work.set_result(None)) == "The timer has stopped."
    assert await failure(lambda _, work: work.cancel()) == "The timer has stopped."
    assert await failure(lambda background, _: background.stop()) is None
