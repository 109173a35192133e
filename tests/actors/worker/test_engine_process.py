import subprocess
import sys

from actors.settings import EngineSettings
from actors.worker.engine_process import _environment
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


def test_neither_an_engine_nor_its_ranks_import_from_the_current_folder(tmp_path):
    environment = _environment(EngineSettings("a/b", [], Targets(), 2, 1, None, True, None))
    folder = fill_with_namesakes(tmp_path)
    subprocess.run([sys.executable, "-c", SPAWN_A_RANK], env=environment, cwd=folder, check=True)
    assert not list(folder.glob("imported-*"))
