"""What every actor needs from Ray Serve."""

import asyncio
import logging
import time
from collections.abc import Callable

import ray
from ray.serve.handle import DeploymentHandle

from actors.links.link import Endpoint, Link
from actors.messages import Message

logger = logging.getLogger("ray.serve")

RETRY_S = 0.2


def now_ms() -> float:
    return time.monotonic() * 1000


def node_address() -> str:
    return ray.util.get_node_ip_address()


class AdmissionLink:
    """A link to whichever admission actor is current, made again whenever it closes."""

    def __init__(
        self, endpoint: Endpoint, admission: DeploymentHandle, join: Callable[[], None]
    ) -> None:
        self.link: Link | None = None
        self._task = asyncio.create_task(self._stay_linked(endpoint, admission, join))

    def send(self, message: Message) -> None:
        """Dropped while there is no link: `join` tells the next actor all that it needs."""
        if self.link is not None:
            self.link.send(message)

    def close(self) -> None:
        self._task.cancel()

    async def _stay_linked(
        self, endpoint: Endpoint, admission: DeploymentHandle, join: Callable[[], None]
    ) -> None:
        while True:
            try:
                async with asyncio.timeout(endpoint.timeout_s):
                    link = endpoint.connect(await admission.address.remote())
            except Exception as error:
                logger.info("No admission actor yet (%s)", type(error).__name__)
            else:
                await link.flush()
                if not link.closed.is_set():
                    self.link = link
                    join()
                    await link.closed.wait()
                    self.link = None
            await asyncio.sleep(RETRY_S)
