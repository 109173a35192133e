import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from actors.common.messages import EngineFailed, EngineReady
from actors.config.settings import EngineSettings, StartupError
from actors.worker import engine_process
from scheduler.targets import Targets
from tests.actors.in_process import in_a_loop
from tests.folders import fill_with_namesakes

# vLLM starts its tensor-parallel ranks in this way.
SPAWN_A_RANK = """
import multiprocessing
rank = multiprocessing.get_context("spawn").Process(target=exec, args=["import scheduler, random"])
rank.start()
rank.join()
raise SystemExit(rank.exitcode)
"""


def environment_of(*flags, gpus):
    settings = EngineSettings("a/b", list(flags), Targets(), gpus, 0.5, None, True, None)
    return engine_process._environment(settings)


def test_neither_an_engine_nor_its_ranks_import_from_the_current_folder(tmp_path):
    environment = environment_of(gpus=2)
    folder = fill_with_namesakes(tmp_path)
    subprocess.run([sys.executable, "-c", SPAWN_A_RANK], env=environment, cwd=folder, check=True)
    assert not list(folder.glob("imported-*"))


def test_an_engine_finds_ninja_though_its_environment_was_never_activated(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    path = environment_of(gpus=1)["PATH"]
    assert shutil.which("ninja", path=path) == str(Path(sys.executable).with_name("ninja"))
    assert path.split(os.pathsep)[1:] == [str(tmp_path)]


def test_an_engine_sees_only_the_gpus_that_ray_reserved_for_it(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    assert environment_of(gpus=2)["CUDA_VISIBLE_DEVICES"] == "2,3"
    assert environment_of(gpus=0)["CUDA_VISIBLE_DEVICES"] == "-1"


@pytest.mark.parametrize(
    ("chosen", "flags", "gpus", "threads"),
    [(None, [], 0, "8"), (None, ["-tp", "2"], 0, "4"), ("1", [], 0, "1"), ("3", [], 1, "3")],
)
def test_a_rank_has_the_operator_s_threads_or_else_its_share(
    monkeypatch, chosen, flags, gpus, threads
):
    monkeypatch.setattr(engine_process, "cpu_cores", lambda: 16)
    monkeypatch.setattr(engine_process, "operators_thread_count", lambda: chosen)
    environment = environment_of(*flags, gpus=gpus)
    assert environment["OMP_NUM_THREADS"] == threads
    assert "VLLM_OMP_NUM_THREADS_SET_BY_VLLM" not in environment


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
    await engine_process.start_engine(EngineSettings("a/b", [], Targets(), 1, 1, None, True, None))
    assert [settings.host_cache_bytes for settings in started] == [None, 0]
    assert fault in started[1].host_cache_fault


@pytest.mark.parametrize("answers", [[[EngineFailed("Bad flag.")]], [None, None]])
@in_a_loop
async def test_any_other_failure_to_start_is_final(answers, monkeypatch):
    started = script(monkeypatch, *answers)
    with pytest.raises(StartupError):
        await engine_process.start_engine(
            EngineSettings("a/b", [], Targets(), 1, 1, None, True, None)
        )
    assert len(started) == len(answers)


def script(monkeypatch, *answers):
    """Each engine in turn gives its answer, or for None is killed. Returns their settings."""
    started = []

    async def start(settings):
        started.append(settings)
        receive = AsyncMock(return_value=answers[len(started) - 1])
        return SimpleNamespace(receive=receive, stop=AsyncMock(return_value=-signal.SIGKILL))

    monkeypatch.setattr(engine_process.EngineProcess, "start", start)
    return started
