"""The clock that the actors pass to `scheduler/`."""

import time


def now_ms() -> float:
    return time.monotonic() * 1000
