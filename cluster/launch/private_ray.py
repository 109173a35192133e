"""A private Ray that listens on loopback, and connects to nothing else."""

import contextlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from actors.common import ray_compat
from actors.config.settings import StartupError

LOOPBACK = "127.0.0.1"
OBJECT_STORE_BYTES = 1 << 30

ENVIRONMENT = ray_compat.PRIVATE_RAY_ENVIRONMENT | {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": LOOPBACK,
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def private_home(folder: Path) -> Path:
    """Makes `folder` a home folder with which a Ray head queries no cloud metadata address."""
    (folder / ray_compat.BOOTSTRAP_FILE).write_text("{}\n")
    return folder


def new_ray_folder() -> Path:
    # Always in /tmp, because Ray keeps sockets here and a socket's path is at most 107 bytes long.
    return Path(tempfile.mkdtemp(prefix="paceline-", dir="/tmp"))


@contextlib.contextmanager
def private_ray(folder: Path | None = None) -> Iterator[None]:
    """Starts Ray, and ends every process of it on the way out. Enter before importing Ray.

    Ray's logs go in `folder`, or else in a temporary one that is removed afterwards.
    """
    home = str(Path.home())
    os.environ.update(ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32), RAY_AUTH_MODE="token")
    import ray

    with contextlib.ExitStack() as cleanup:
        if folder is None:
            folder = new_ray_folder()
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        try:
            os.environ["HOME"] = str(private_home(folder))
            _start(str(folder), home)
            os.environ["HOME"] = home
            yield
        finally:
            os.environ["HOME"] = home
            descendants = psutil.Process().children(recursive=True)
            ray.shutdown()
            # Ray's actors exit only once they notice that it has gone, which a busy one may not.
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
            # The actors get the real home folder back, for the user's model cache and token.
            runtime_env={"env_vars": {"HOME": home}},
        )
    except Exception as error:  # Ray raises a plain Exception when it times out.
        raise StartupError(f"Ray did not start: {error}") from error
