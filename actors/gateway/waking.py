"""Wakes the worker groups that have scaled to zero, when a request needs one of them."""

import asyncio
import logging
from collections.abc import Callable, Mapping

from ray.serve.handle import DeploymentHandle

logger = logging.getLogger("ray.serve")

POLL_S = 0.25


async def wake_when_needed(
    groups: Mapping[str, DeploymentHandle], needed: Callable[[], set[str]]
) -> None:
    """Keeps a call open to each group that is needed, which makes Serve start a replica for it."""
    calls: dict[str, asyncio.Task[None]] = {}
    while True:
        await asyncio.sleep(POLL_S)
        wanted = needed()
        for name, handle in groups.items():
            if name in calls and (calls[name].done() or name not in wanted):
                calls.pop(name).cancel()
            elif name in wanted and name not in calls:
                calls[name] = asyncio.create_task(_wake(handle))


async def _wake(group: DeploymentHandle) -> None:
    try:
        await group.wake.remote()
    except Exception as error:
        logger.info("Could not wake a worker (%s)", type(error).__name__)
