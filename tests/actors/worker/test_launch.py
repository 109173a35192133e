import signal
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from actors.common.messages import EngineFailed, EngineReady
from actors.config.settings import EngineSettings, StartupError
from actors.worker.engine_process import EngineProcess
from actors.worker.gang import Followers
from actors.worker.launch import engines_of, launch
from scheduler.targets import Targets
from tests.actors.in_process import in_a_loop

READY = [EngineReady(0, "", 1, "gpu", None, [])]


@pytest.mark.parametrize(
    ("first", "fault"),
    [([EngineFailed("No room.", had_host_cache=True)], "(No room)"), (None, "was killed")],
)
@in_a_loop
async def test_an_engine_that_fails_with_a_host_cache_starts_again_without(
    first, fault, monkeypatch
):
    started = script(monkeypatch, first, READY)
    await launch(settings(), Followers(0))
    assert [own.host_cache_bytes for own in started] == [None, 0]
    assert fault in started[1].host_cache_fault


@pytest.mark.parametrize("answers", [[[EngineFailed("Bad flag.")]], [None, None]])
@in_a_loop
async def test_any_other_failure_to_start_is_final(answers, monkeypatch):
    started = script(monkeypatch, *answers)
    with pytest.raises(StartupError):
        await launch(settings(), Followers(0))
    assert len(started) == len(answers)


def script(monkeypatch, *answers):
    """Each engine in turn gives its answer, or for None is killed. Returns their settings."""
    started = []

    async def start(own, _listener):
        started.append(own)
        receive = AsyncMock(return_value=answers[len(started) - 1])
        return SimpleNamespace(receive=receive, stop=AsyncMock(return_value=-signal.SIGKILL))

    monkeypatch.setattr(EngineProcess, "start", start)
    return started


def settings(*flags, gpus=1):
    return EngineSettings("a/b", list(flags), Targets(), gpus, 1, None, True, None)


@pytest.mark.parametrize(
    ("flags", "places"),
    [
        ("-tp 16 --nnodes 2", [(0, 0, 8), (1, 0, 8)]),
        ("-tp 4 -dp 4 -ep --nnodes 2", [(0, 0, 4), (0, 1, 4), (1, 2, 4), (1, 3, 4)]),
        ("-tp 16 -dp 2 -ep --nnodes 4", [(0, 0, 8), (1, 0, 8), (2, 1, 8), (3, 1, 8)]),
    ],
)
def test_each_node_has_an_engine_for_each_of_its_ranks(flags, places):
    engines = engines_of(settings(*flags.split(), gpus=8))
    assert [(own.place.node, own.place.rank, own.gpus) for own in engines] == places
    seeds = {(own.place.rank, own.vllm_args[1]) for own in engines}
    assert len(seeds) == len({seed for _, seed in seeds}) == places[-1][1] + 1


@in_a_loop
async def test_one_rank_that_cannot_start_stops_the_others(monkeypatch):
    monkeypatch.setattr("actors.worker.launch.node_address", lambda: "127.0.0.1")
    engines = [
        SimpleNamespace(receive=AsyncMock(return_value=answer), stop=AsyncMock())
        for answer in (READY, [EngineFailed("No such kernel.")])
    ]
    monkeypatch.setattr(EngineProcess, "start", AsyncMock(side_effect=engines))
    with pytest.raises(StartupError, match="No such kernel"):
        await launch(settings("-dp", "2", "-ep", gpus=2), Followers(0))
    assert [engine.stop.await_count for engine in engines] == [1, 1]
