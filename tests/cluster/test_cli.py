import os
import socket
import subprocess
import sys
from importlib.metadata import version

import pytest

from benchmarks.harness.servers import BIN, free_port


def paceline(*words, **variables):
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | variables
    command = [BIN / "paceline", *words]
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=400)


def assert_one_message(result, cause):
    assert result.returncode == 1
    assert result.stderr.startswith("Error: ") and cause in result.stderr
    assert "Traceback" not in result.stdout + result.stderr


@pytest.mark.parametrize("module", ["launcher", "driver"])
def test_launching_does_not_import_ray_early(module):
    """Ray's native code could crash the launcher, and the driver must set Ray's variables first."""
    code = f"import sys, cluster.launch.{module}; print('ray' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_help_imports_nothing_heavy():
    code = "import sys, cluster.cli; print({'torch', 'ray', 'vllm', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
    assert all(name in paceline("--help").stdout for name in ("serve", "status", "simulate"))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--replicas", "0"], "replicas"),
        (["./no/such/model"], "There is no model at ./no/such/model"),
        (["nobody/nothing"], "'nobody/nothing' is not here"),
    ],
)
def test_what_can_be_known_early_is_said_before_ray_starts(words, cause):
    result = paceline("serve", *words, "--port", str(free_port()))
    assert_one_message(result, cause)
    assert not result.stdout


def test_a_busy_port_is_named_even_if_its_holder_would_share_it():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as holder:
        port = holder.getsockname()[1]
        assert_one_message(paceline("serve", "--port", str(port)), f"127.0.0.1:{port}")


def test_status_with_no_cluster():
    assert_one_message(paceline("status", "--url", f"127.0.0.1:{free_port()}"), "No Paceline at")


@pytest.mark.engine
@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--max-modl-len", "5"], "--max-modl-len"), (["--kv-cache-memory-bytes", "9T"], "memory")],
)
def test_a_failed_start_gives_one_message(flags, cause, warm):
    result = paceline("serve", "--port", str(free_port()), *flags, **warm.variables)
    assert_one_message(result, cause)


def test_the_version_and_the_short_help_flag():
    assert paceline("--version").stdout.startswith(f"paceline {version('paceline')} (vLLM 0.")
    assert "simulate" in paceline("-h").stdout and "--gap-ms" in paceline("serve", "-h").stdout


@pytest.mark.engine
def test_check_names_every_fault_of_a_line_and_its_file(tmp_path, warm):
    (config := tmp_path / "c.yaml").write_text(
        "version: 1\ngap_mss: 1\napi_keys: [{env: UNSET_KEY}]\nvllm_args: [--dtype, float7]\n"
    )
    words = f"./nothing --check --config {config} --replicas two --max-modl-len 5 --name a/b"
    result = paceline("serve", *words.split(), VLLM_SERVER_DEV_MODE="1", **warm.variables)
    assert result.returncode == 1
    named = (
        "--name replicas gap_mss UNSET_KEY ./nothing VLLM_SERVER_DEV_MODE --dtype --max-modl-len"
    )
    lines = result.stderr.splitlines()
    assert all(name in line for name, line in zip(named.split(), lines, strict=True)), lines


def test_check_passes_a_good_line_and_starts_and_writes_nothing(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as running:
        words = f"--check --port {running.getsockname()[1]} --request-log {tmp_path}/log"
        result = paceline("serve", *words.split())
    assert (result.returncode, result.stdout, [*tmp_path.iterdir()]) == (
        0,
        "No faults found.\n",
        [],
    )
