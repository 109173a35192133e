"""An actor's background work. If any of it dies, the actor fails its health check."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any

logger = logging.getLogger("ray.serve")


class Background:
    """Holds the tasks that an actor cannot work without, and the first reason that one ended.

    asyncio only logs a task's exception, so the actor would otherwise live on without that work.
    """

    def __init__(self) -> None:
        self.failure: str | None = None
        self._tasks: set[asyncio.Future[Any]] = set()

    def start(self, name: str, work: Coroutine[Any, Any, Any] | asyncio.Future[Any]) -> None:
        """Runs `work`, which must last until `stop`."""
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(lambda _: self._ended(name, task))

    def soon(self, name: str, callback: Callable[[], None]) -> None:
        """Calls `callback` on the event loop's next turn."""

        def guarded() -> None:
            try:
                callback()
            except Exception as error:
                self._died(name, error)

        asyncio.get_running_loop().call_soon(guarded)

    def fail(self, reason: str) -> None:
        self.failure = self.failure or reason

    def check(self) -> None:
        """Raises if the actor is unhealthy, which makes Serve replace it."""
        if self.failure is not None:
            raise RuntimeError(self.failure)

    def stop(self) -> None:
        tasks, self._tasks = self._tasks, set()
        for task in tasks:
            task.cancel()

    def _ended(self, name: str, task: asyncio.Future[Any]) -> None:
        if task in self._tasks:
            self._died(name, None if task.cancelled() else task.exception())

    def _died(self, name: str, error: BaseException | None) -> None:
        reason = f"The {name} has stopped" + (f" on {type(error).__name__}." if error else ".")
        if error is not None or self.failure is None:
            logger.error(reason, exc_info=error)
        self.fail(reason)
