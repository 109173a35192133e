import os
import signal
import subprocess

import psutil
import pytest

from actors.worker.compilers import CompilerMeter
from actors.worker.watchdog import COMPILE_LIMIT_S, Watchdog
from benchmarks.harness.servers import wait_for


def seconds_until_stalled(watchdog):
    return next(second for second in range(1, 1000) if watchdog.stalled(1))


def step(watchdog, seconds):
    assert not any(watchdog.stalled(1) for _ in range(seconds))
    watchdog.feed()


def test_silence_past_the_limit_is_a_stall():
    assert seconds_until_stalled(Watchdog(stall_s=5)) == 6


def test_an_engine_that_slows_down_is_left_alone_and_its_slowness_is_later_forgotten():
    watchdog = Watchdog(stall_s=5)
    for seconds in (4, 30, 200, 200):
        step(watchdog, seconds)
    for _ in range(100):
        step(watchdog, 0)
    assert seconds_until_stalled(watchdog) == 6


def test_compiling_is_excused_up_to_a_limit_and_does_not_count_as_a_slow_step():
    watchdog = Watchdog(stall_s=5)
    for _ in range(COMPILE_LIMIT_S):
        assert not watchdog.stalled(1)
        watchdog.excuse()
    assert next(s for s in range(1, 99) if watchdog.stalled(1) or watchdog.excuse()) == 6


@pytest.mark.parametrize(("child", "compiling"), [("ptxas", True), ("rank", False)])
def test_a_busy_compiler_is_progress_and_a_spinning_rank_is_not(tmp_path, child, compiling):
    (tmp_path / child).symlink_to("/bin/sh")
    script = f"{tmp_path / child} -c 'while :; do :; done' & wait"
    engine = subprocess.Popen(["/bin/sh", "-c", script], process_group=0)
    try:
        (busy,) = wait_for(psutil.Process(engine.pid).children)
        meter = CompilerMeter(engine.pid)
        before_s = busy.cpu_times().user
        wait_for(lambda: busy.cpu_times().user > before_s + 0.03)
        assert meter.advanced() == compiling
    finally:
        os.killpg(engine.pid, signal.SIGKILL)
        engine.wait()
