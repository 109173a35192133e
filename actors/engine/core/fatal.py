"""Ends the engine process when a part of it dies, even while it is idle.

The worker sees the exit and fails its health check, so that Serve replaces the replica.
"""

import os
import sys
import threading
from typing import NoReturn

from actors.engine.logs import without_message


def exit_engine(reason: str) -> NoReturn:
    """Works from any thread, and does not wait for the others, which may be stuck on a device."""
    try:
        print(f"The engine is exiting: {reason}", file=sys.stderr, flush=True)
    finally:
        os._exit(1)


def exit_on_rank_death() -> NoReturn:
    """The callback for vLLM's executor, which watches the process of each parallel rank."""
    exit_engine("the process of a tensor- or pipeline-parallel rank has died.")


def exit_on_thread_failure() -> None:
    """By default, Python only prints a thread's uncaught exception and carries on without it."""

    def hook(failure: threading.ExceptHookArgs) -> None:
        name = failure.thread.name if failure.thread else "unknown"
        trace = without_message(failure.exc_value or failure.exc_type())
        exit_engine(f"its thread {name!r} failed.\n{trace}")

    threading.excepthook = hook
