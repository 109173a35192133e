"""How a gateway or a worker finds the admission actor, and finds it again."""

import asyncio
import logging
from collections.abc import Callable

from ray.serve.handle import DeploymentHandle

from actors.common.messages import Message, Stopping
from actors.links.link import Endpoint, Link

logger = logging.getLogger("ray.serve")

RETRY_S = 0.2
RELEASE_POLL_S, ADMISSION_RESTART_S = 0.05, 5.0


class AdmissionLink:
    """Holds a link to whichever admission actor is current, or None while there is none."""

    def __init__(
        self, endpoint: Endpoint, admission: DeploymentHandle, join: Callable[[], None]
    ) -> None:
        """`join` is called for each new link, and must tell admission all that it needs."""
        self.link: Link | None = None
        self._endpoint = endpoint
        self._admission = admission
        self._join = join
        self._stopping = False

    def send(self, message: Message) -> None:
        """While there is no link, the message is dropped."""
        if self.link is not None:
            self.link.send(message)

    async def await_release(self, may_go: Callable[[], bool]) -> None:
        """Old gateways may need the last replica of their weights. Serve bounds this wait."""
        self._stopping, alone_s = True, 0.0
        self.send(Stopping())
        while not may_go() and alone_s < ADMISSION_RESTART_S:
            await asyncio.sleep(RELEASE_POLL_S)
            alone_s = 0.0 if self.link else alone_s + RELEASE_POLL_S

    async def run(self) -> None:
        while not self._endpoint.closed:
            try:
                async with asyncio.timeout(self._endpoint.timeout_s):
                    address = await self._admission.address.remote()
            except Exception as error:
                logger.info("No admission actor yet (%s)", type(error).__name__)
            else:
                await self._use(self._endpoint.connect(address))
            await asyncio.sleep(RETRY_S)

    async def _use(self, link: Link) -> None:
        await link.settled.wait()
        if not link.closed.is_set() and not self._endpoint.closed:
            self.link = link
            self._join()
            if self._stopping:
                self.send(Stopping())
            await link.closed.wait()
            self.link = None
