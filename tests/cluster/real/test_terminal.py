"""What the user of `paceline serve` sees. The last test ends this folder's cluster."""

import re
import signal
from pathlib import Path

import psutil
import pytest

pytestmark = pytest.mark.engine


def test_the_summary_is_short_and_the_logs_are_elsewhere(server):
    summary = server.log.read_text()
    assert len([line for line in summary.splitlines() if "chunks up to" not in line]) <= 10
    assert f"curl {server.url}/v1/chat/completions" in summary
    chunk_size = re.search(r"cpu, [\d.]+ GB, chunks up to (\d+) tokens", summary)[1]
    assert int(chunk_size) == server.cluster()["replicas"][0]["chunk_size"]
    assert "V1 LLM engine" in Path(re.search(r"Logs are in (\S+)\. ", summary)[1]).read_text()


def test_ctrl_c_leaves_no_process_behind(server):
    family = server.processes()
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait(60) == 0
    assert len(family) > 5
    assert psutil.wait_procs(family, timeout=5)[1] == []
