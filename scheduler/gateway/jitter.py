"""Measures how unevenly tokens travel from the engines to a gateway."""

import math

from scheduler.tuning import TUNING

# Over a longer silence than this, two machines' clocks may have drifted apart.
COMPARABLE_MS = 2000.0


class JitterMeter:
    """Holds the most by which one step's tokens took longer to arrive than the last step's."""

    def __init__(self) -> None:
        self._last: dict[tuple[str, int], tuple[float, float]] = {}
        self._peak_ms: float | None = None
        self._due_ms = -math.inf

    def observe(self, replica_id: str, sent_ms: float, now_ms: float, rank: int = 0) -> None:
        """`sent_ms` is on the rank's clock."""
        last = self._last.get((replica_id, rank))
        self._last[replica_id, rank] = sent_ms, now_ms
        if last is not None and sent_ms - last[0] < COMPARABLE_MS:
            self._peak_ms = max((now_ms - last[1]) - (sent_ms - last[0]), self._peak_ms or 0.0)

    def forget(self, replica_id: str) -> None:
        self._last = {key: times for key, times in self._last.items() if key[0] != replica_id}

    def take_peak_ms(self, now_ms: float) -> float | None:
        """The peak to send to admission, if one is due and anything has been streamed."""
        if now_ms < self._due_ms or self._peak_ms is None:
            return None
        peak_ms, self._peak_ms, self._due_ms = self._peak_ms, None, now_ms + TUNING.jitter_every_ms
        return peak_ms
