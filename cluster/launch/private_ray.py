"""A private Ray that listens on loopback, and connects to nothing else."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from actors.settings import StartupError

LOOPBACK = "127.0.0.1"
OBJECT_STORE_BYTES = 1 << 30

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray then stops looking for the machine's outward address, and binds to loopback.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # By default its actors, and so the engines, yield the CPU to every other process.
    "RAY_worker_niceness": "0",
    # Spare worker processes would never be used, and take cores from the start-up.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # An engine on CPU feels every wake-up beside it. Nothing reads this Ray's own statistics,
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "60000",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
    # and it has few actors to place.
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": LOOPBACK,
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def private_home(folder: Path) -> Path:
    """A Ray head asks cloud metadata addresses where it runs, unless its home has this file."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    return folder


@contextlib.contextmanager
def private_ray() -> Iterator[None]:
    """Starts Ray, and ends every process of it on the way out. Enter before importing Ray."""
    home = str(Path.home())
    os.environ.update(ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32), RAY_AUTH_MODE="token")
    import ray

    # In /tmp, because Ray keeps sockets here and a socket's path cannot be long.
    with tempfile.TemporaryDirectory(
        prefix="paceline-", dir="/tmp", ignore_cleanup_errors=True
    ) as folder:
        try:
            os.environ["HOME"] = str(private_home(Path(folder)))
            _start(folder, home)
            os.environ["HOME"] = home
            yield
        finally:
            os.environ["HOME"] = home
            descendants = psutil.Process().children(recursive=True)
            ray.shutdown()
            # Ray leaves its actors to notice that it has gone, and a busy one takes its time.
            for process in descendants:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(descendants, timeout=1)


def _start(folder: str, home: str) -> None:
    import ray

    try:
        ray.init(
            address="local",
            include_dashboard=False,
            object_store_memory=OBJECT_STORE_BYTES,
            # The actors get the real one back, with the user's model cache and token.
            runtime_env={"env_vars": {"HOME": home}},
            _node_ip_address=LOOPBACK,
            _temp_dir=folder,
        )
    except Exception as error:  # Ray raises a plain Exception when it times out.
        raise StartupError(f"Ray did not start: {error}") from error
