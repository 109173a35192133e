"""Tells a hung engine from a slow one."""

# An engine is slow, not hung, until it is silent for this many times its longest recent step.
SLOW_FACTOR = 10
FORGET = 0.9
# An idle engine reports each second, so only a longer silence is worth a look for compilers.
QUIET_S = 1.5
# The longest that one step may wait for kernels to compile.
COMPILE_LIMIT_S = 1800


class Watchdog:
    """An engine reports between steps, and each second when idle. Silence means a stuck step."""

    def __init__(self, stall_s: float) -> None:
        self.silent_s = 0.0
        self._stall_s = stall_s
        self._longest_s = 0.0
        self._compiling_s = 0.0

    def feed(self) -> None:
        self._longest_s = max(self.silent_s, self._longest_s * FORGET)
        self.silent_s = self._compiling_s = 0.0

    def excuse(self) -> None:
        """Puts the silence so far down to a compiler, so that it is neither a stall nor a step."""
        self._compiling_s += self.silent_s
        if self._compiling_s <= COMPILE_LIMIT_S:
            self.silent_s = 0.0

    def stalled(self, tick_s: float) -> bool:
        """Counts ticks and not the clock, so that a pause of the whole node blames nobody."""
        self.silent_s += tick_s
        return self.silent_s > max(self._stall_s, SLOW_FACTOR * self._longest_s)
