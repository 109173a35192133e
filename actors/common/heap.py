"""Keeps Python's garbage collector away from what start-up builds."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def lasting_objects() -> Iterator[None]:
    """Importing vLLM makes a million objects. Scanning them slows start-up, and then steps."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
