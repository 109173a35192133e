"""An idle engine exits when a part of it dies."""

import asyncio
import subprocess
import sys

import psutil
import pytest

from actors.common.messages import EngineReady, Reported
from actors.config.settings import EngineSettings
from actors.worker.engine_process import EngineProcess
from benchmarks.harness.servers import modelled_flags
from cluster.config import DEFAULT_MODEL
from scheduler.messages import Targets

pytestmark = pytest.mark.engine

FAILING_THREAD = """
import threading
from actors.engine.core import fatal

def copy(prompt):
    raise ValueError(prompt)

fatal.exit_on_thread_failure()
threading.Thread(target=copy, args=["zanzibar"], name="copier").start()
threading.Event().wait(20)
"""


def test_a_thread_s_failure_ends_the_process_and_logs_no_client_text():
    result = subprocess.run([sys.executable, "-c", FAILING_THREAD], capture_output=True, text=True)
    assert result.returncode == 1
    assert "'copier' failed" in result.stderr and "ValueError" in result.stderr
    assert "zanzibar" not in result.stderr


def test_an_idle_engine_exits_when_a_tensor_parallel_rank_dies(monkeypatch, capfd):
    """vLLM's real multi-process executor, with a modelled GPU in each rank."""
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")  # Spares each rank an import.
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    flags = [*modelled_flags(instant=True, host_ms=0), "--distributed-executor-backend", "mp"]
    # Three ranks, because the default model has nine heads.
    flags += ["--worker-cls", "benchmarks.harness.modelled_gpu.worker.ModelledWorker", "-tp", "3"]
    settings = EngineSettings(DEFAULT_MODEL, flags, Targets(), 0, 1, None, True, None)

    async def scenario():
        engine = await EngineProcess.start(settings)
        try:
            (ready,) = await engine.receive()
            assert isinstance(ready, EngineReady), ready
            assert isinstance((await engine.receive())[0], Reported)
            children = psutil.Process(ready.pid).children()
            ranks = [child for child in children if "Worker" in " ".join(child.cmdline())]
            assert len(ranks) == 3
            ranks[1].kill()
            async with asyncio.timeout(60):
                while await engine.receive() is not None:
                    pass
        finally:
            status = await engine.stop()
        return status, ranks

    status, ranks = asyncio.run(scenario())
    assert status == 1
    assert "rank has died" in capfd.readouterr().err
    assert not any(rank.is_running() for rank in ranks)
