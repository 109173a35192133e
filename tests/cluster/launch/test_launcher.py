"""`paceline serve` in a terminal, in a user's own folder, and with a Ray that fails."""

import contextlib
import os
import pty
import re
import shutil
import subprocess
import threading
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import pytest

from actors.api.listener import reserve_port
from actors.config.settings import StartupError
from benchmarks.harness.servers import BIN, START_S, free_port, spawn, wait_for
from cluster.launch.flag_check import FlagCheck
from tests import hybrid
from tests.folders import fill_with_namesakes

KEYS = ["first-s3cret", "second-s3cret"]


@dataclass
class Terminal:
    process: subprocess.Popen
    url: str
    folder: Path
    output: bytes = b""

    def read(self, descriptor):
        with contextlib.suppress(OSError):  # The last process that held the terminal has gone.
            while chunk := os.read(descriptor, 4096):
                self.output += chunk

    @property
    def lines(self):
        """What is left on the screen. A spinner returns to the start of its line and erases it."""
        text = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", self.output.decode(errors="replace"))
        return [line.rpartition("\r")[2] for line in text.split("\r\n")]

    @property
    def text(self):
        return "\n".join(self.lines)


@pytest.fixture(scope="module")
def terminal(tmp_path_factory):
    folder, port = fill_with_namesakes(tmp_path_factory.mktemp("project")), free_port()
    command = [BIN / "paceline", "serve", "--port", str(port), *hybrid.FLAGS]
    command += ["--served-model-name", "chat", "--api-key", *KEYS]
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, cwd=folder, env=environment, **streams) as process:
        os.close(theirs)
        terminal = Terminal(process, f"http://127.0.0.1:{port}", folder)
        threading.Thread(target=terminal.read, args=[ours], daemon=True).start()
        try:
            wait_for(lambda: "Ctrl-C" in terminal.text or "Error" in terminal.text, START_S)
            assert "Ctrl-C" in terminal.text, terminal.text
            yield terminal
        finally:
            process.terminate()
    os.close(ours)


def named_logs(message):
    log, ray_logs = re.search(
        r"More is in (\S+), and Ray's own logs are in (\S+)\.", message
    ).groups()
    return Path(log), Path(ray_logs)


@pytest.mark.engine
def test_no_process_imports_from_the_current_folder(terminal):
    request = {"model": "chat", "prompt": "Hi", "max_tokens": 2}
    headers = {"x-api-key": KEYS[0]}
    url = f"{terminal.url}/v1/completions"
    assert httpx.post(url, json=request, headers=headers, timeout=60, trust_env=False).is_success
    assert not list(terminal.folder.glob("imported-*"))


@pytest.mark.engine
def test_in_a_terminal_the_logs_go_to_the_file_and_not_to_the_screen(terminal):
    assert b"\x1b[?25l" in terminal.output, "No spinner was shown, so this was not a terminal."
    assert len(terminal.lines) < 15, terminal.text
    log = Path(re.search(r"Logs are in (\S+)\. ", terminal.text)[1]).read_text()
    assert "Started a local Ray instance" in log and "V1 LLM engine" in log


@pytest.mark.engine
def test_both_keys_work_and_neither_is_a_model(terminal):
    def models(key):
        return httpx.get(f"{terminal.url}/v1/models", headers={"x-api-key": key}, trust_env=False)

    assert [[model["id"] for model in models(key).json()["data"]] for key in KEYS] == [["chat"]] * 2
    assert models("chat").status_code == 401


@pytest.mark.engine
def test_a_client_can_check_the_tokens_and_logprobs_of_a_hybrid_model_with_drafts(terminal):
    hybrid.check_tokens_and_logprobs(terminal.url, {"x-api-key": KEYS[0]})


@pytest.mark.engine
def test_when_ray_dies_one_message_names_logs_that_hold_no_key(terminal):
    family = psutil.Process(terminal.process.pid).children(recursive=True)
    next(process for process in family if process.name() == "gcs_server").kill()
    assert terminal.process.wait(60) == 1
    wait_for(lambda: "logs are in" in terminal.text)
    assert terminal.text.count("Error") == 1 and "Ray stopped unexpectedly" in terminal.text
    assert psutil.wait_procs(family, timeout=5)[1] == []

    log, ray_logs = named_logs(terminal.text)
    files = [log, *(file for file in ray_logs.rglob("*") if file.is_file())]
    assert ray_logs / "gcs_server.out" in files
    assert not [file for file in files if b"s3cret" in file.read_bytes()]
    assert b"s3cret" not in terminal.output
    shutil.rmtree(ray_logs.parents[1])


@pytest.mark.engine
@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RAY_OVERRIDE_RESOURCES": "{"}, "Ray did not start"),
        # Ray's native code crashes the driver over this one, with no Python exception.
        ({"RAY_task_retry_delay_ms": "soon"}, "Ray stopped unexpectedly"),
    ],
)
def test_when_ray_cannot_start_one_message_names_logs_that_are_kept(variables, message):
    port = free_port()
    with spawn([BIN / "paceline", "serve", "--port", str(port)], port, **variables) as server:
        assert server.process.wait(START_S) == 1
    stage, error, where = server.log.read_text().splitlines()
    assert stage == "Starting Ray..." and error.startswith(f"Error: {message}")
    log, *ray_logs = map(Path, re.findall(r"in (/\S+)[,.]", where))
    assert log.read_text()
    for folder in ray_logs:
        assert folder.is_dir()
        shutil.rmtree(folder.parents[1])


@pytest.mark.engine
def test_the_flag_check_works_in_a_folder_of_namesakes(tmp_path):
    with (
        contextlib.chdir(fill_with_namesakes(tmp_path)),
        FlagCheck({"vllm_args": ["--no-such-flag"]}) as check,
    ):
        check._process.wait(START_S)
        with pytest.raises(StartupError, match="--no-such-flag"):
            check.raise_if_failed()


def test_two_starts_cannot_share_a_port_that_neither_has_bound_yet():
    port = free_port()
    with (
        reserve_port("127.0.0.1", port),
        pytest.raises(StartupError, match="Another `paceline serve`"),
        reserve_port("127.0.0.1", port),
    ):
        pass
    with reserve_port("127.0.0.1", port):
        pass
