import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from actors.config.settings import EngineSettings
from actors.worker import engine_process
from scheduler.targets import Targets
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
