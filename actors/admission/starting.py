"""Counts the replicas that have no engine yet, which only Serve's controller knows of."""

import asyncio
import contextlib
import math
import time

from ray import serve

from actors.config.deployments import group_of

FRESH_S = 1.0
# The controller may be restarting. Whoever asked then gets the last count.
PATIENCE_S = 0.5


class StartingReplicas:
    """Holds the latest count, and at most one question to the controller."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._counted_s = -math.inf
        self._counting: asyncio.Task[None] | None = None

    async def by_group(self) -> dict[str, int]:
        """These replicas are waiting for a GPU, loading their weights or calibrating."""
        if self._counting is None and time.monotonic() > self._counted_s + FRESH_S:
            self._counting = asyncio.create_task(self._count())
            await asyncio.wait([self._counting], timeout=PATIENCE_S)
        return self._counts

    async def _count(self) -> None:
        # Ray raises errors of many kinds while its controller is away.
        with contextlib.suppress(Exception):
            self._counts = await asyncio.to_thread(_ask, serve.get_replica_context().app_name)
        self._counted_s, self._counting = time.monotonic(), None


def _ask(application: str) -> dict[str, int]:
    return {
        group: count
        for name, deployment in serve.status().applications[application].deployments.items()
        if (group := group_of(name)) and (count := deployment.replica_states.get("STARTING"))
    }
