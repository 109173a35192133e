"""Lets replicas with KV connectors or cache events share a node.

Every replica gets the same vLLM flags, so each would otherwise listen on the same ports and open
the same file in shared memory.
"""

import errno
import fcntl
import logging
import os
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed.kv_events import ZmqEventPublisher

from actors.config.settings import StartupError

logger = logging.getLogger(__name__)

# Wide enough that neighbouring ports, such as 5557 for events and 5558 for replays, never meet.
PORT_STRIDE = 100
MOST_REPLICAS_ON_A_NODE = 64
PORT_VARIABLES = (
    "VLLM_NIXL_SIDE_CHANNEL_PORT",
    "VLLM_P2P_SIDE_CHANNEL_PORT",
    "VLLM_MOONCAKE_BOOTSTRAP_PORT",
)
SEAT_ADDRESS = "\0paceline-connector-seat-{}"
SHARED_MEMORY = Path("/dev/shm")
# vLLM names an offloading tier's files `vllm_offload_`, the engine's id, and a suffix.
FILE_PREFIX = "vllm_offload_"
LOCK_SUFFIX = ".paceline-lock"


@contextmanager
def starting_apart(config: VllmConfig) -> Iterator[None]:
    """Gives an engine that is built in this block its own ports and id, and leaves no files."""
    transfer = config.kv_transfer_config
    events = [c for c in (config.kv_events_config, config.ec_events_config) if c is not None]
    if transfer is None and not events:
        yield
        return

    seat = _take_seat()
    logger.info("This replica's connector ports are %d above those given.", seat * PORT_STRIDE)
    for publisher in events:
        if ZmqEventPublisher._is_bind_endpoint(publisher.endpoint):
            publisher.endpoint = _own_endpoint(publisher.endpoint, seat)
        if publisher.replay_endpoint:
            publisher.replay_endpoint = _own_endpoint(publisher.replay_endpoint, seat)
    if transfer is None:
        yield
        return

    for name in PORT_VARIABLES:
        os.environ[name] = str(_own_port(getattr(envs, name), seat))
    transfer.kv_port = _own_port(transfer.kv_port, seat)
    # Peers remember an id's blocks and address, so even a replica's replacement needs a new one.
    transfer.engine_id = f"{transfer.engine_id}-{uuid.uuid4().hex[:12]}"
    with _unnamed_afterwards(transfer.engine_id):
        yield


def _take_seat() -> int:
    """The lowest number that no other engine in this network namespace has.

    It is held as an abstract socket's name, which the kernel frees however the process ends.
    """
    for seat in range(MOST_REPLICAS_ON_A_NODE):
        with socket.socket(socket.AF_UNIX) as holder:
            try:
                holder.bind(SEAT_ADDRESS.format(seat))
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                holder.detach()
                return seat
    raise StartupError(
        f"At most {MOST_REPLICAS_ON_A_NODE} replicas with a KV connector or cache events can share "
        "a node. Run fewer on this one."
    )


def _own_port(port: int, seat: int) -> int:
    own = port + seat * PORT_STRIDE if port else 0  # Port 0 already asks for any free one.
    if own > 65_535:
        raise StartupError(
            f"Connector port {port} is too high: each further replica on a node adds "
            f"{PORT_STRIDE} to it, which makes {own}. Choose a lower port."
        )
    return own


def _own_endpoint(endpoint: str, seat: int) -> str:
    if not endpoint.startswith("tcp://"):
        return f"{endpoint}-{seat}" if seat else endpoint
    host, _, port = endpoint.rpartition(":")
    return f"{host}:{_own_port(int(port), seat)}" if port.isdigit() else endpoint


@contextmanager
def _unnamed_afterwards(engine_id: str) -> Iterator[None]:
    """Unlinks an engine's files in shared memory once its processes have mapped them.

    The memory then goes back to the node when the engine ends, even if it is killed. One that is
    killed sooner leaves its files beside a lock that nobody holds, for the next engine to remove.
    """
    for lock in SHARED_MEMORY.glob(f"{FILE_PREFIX}*{LOCK_SUFFIX}"):
        # Passes over a lock that is held, has just gone, or is another user's.
        with suppress(BlockingIOError, FileNotFoundError, PermissionError), lock.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove_files(lock)
    lock = SHARED_MEMORY / f"{FILE_PREFIX}{engine_id}{LOCK_SUFFIX}"
    # It gets its name only once it is held, so that no other engine takes it for abandoned.
    with lock.with_suffix(".new").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        Path(file.name).rename(lock)
        try:
            yield
        finally:
            _remove_files(lock)


def _remove_files(lock: Path) -> None:
    prefix = lock.name.removesuffix(LOCK_SUFFIX)
    for path in SHARED_MEMORY.iterdir():
        if path.name.startswith(prefix) and path != lock:
            path.unlink(missing_ok=True)
    lock.unlink(missing_ok=True)
