"""Swaps one of vLLM's names for a moment, where vLLM offers no hook."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


@contextmanager
def replaced(module: ModuleType, name: str, replacement: object) -> Iterator[None]:
    """Raises `AttributeError` if a new vLLM has dropped the name."""
    original = getattr(module, name)
    setattr(module, name, replacement)
    try:
        yield
    finally:
        setattr(module, name, original)
