"""Steady decode: a faster way through a step in which every request only decodes.

It gives what vLLM's `Scheduler.schedule` and `update_from_output` would give, and leaves the same
state behind. `test_steady.py` compares the two after every step.
"""

from actors.engine.core.steady.fallback import Fallback
from actors.engine.core.steady.step import SteadyDecode

__all__ = ["Fallback", "SteadyDecode"]
