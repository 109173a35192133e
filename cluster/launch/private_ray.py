"""A private Ray that listens on loopback, and connects to nothing else."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from actors import ray_compat
from actors.settings import StartupError

LOOPBACK = "127.0.0.1"
OBJECT_STORE_BYTES = 1 << 30

ENVIRONMENT = ray_compat.PRIVATE_RAY_ENVIRONMENT | {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": LOOPBACK,
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def private_home(folder: Path) -> Path:
    """A Ray head asks cloud metadata addresses where it runs, unless its home has this file."""
    (folder / ray_compat.BOOTSTRAP_FILE).write_text("{}\n")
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
    try:
        ray_compat.start_local_ray(
            LOOPBACK,
            folder,
            include_dashboard=False,
            object_store_memory=OBJECT_STORE_BYTES,
            # The actors get the real one back, with the user's model cache and token.
            runtime_env={"env_vars": {"HOME": home}},
        )
    except Exception as error:  # Ray raises a plain Exception when it times out.
        raise StartupError(f"Ray did not start: {error}") from error
