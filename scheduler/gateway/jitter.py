"""Part of each gap is kept back, because a token's way from engine to gateway varies in length."""

# Of the gap. Any more would cost more prefill than the streams that it saves are worth.
MOST_SHARE = 0.3
# A delay this many times what could be kept back is a stall, and says nothing about the rest.
STALL_RATIO = 3
# The way on to the client varies too, where nothing measures it.
SAFETY = 1.5
HALF_LIFE_PEAKS = 100
# Over longer than this, two machines' clocks may drift apart.
COMPARABLE_MS = 2000.0


class JitterMeter:
    """In a gateway: how much longer a step's tokens took to come than the step's before."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[float, float]] = {}
        self._peak_ms: float | None = None

    def observe(self, replica_id: str, sent_ms: float, now_ms: float) -> None:
        """`sent_ms` is on the replica's clock."""
        last = self._last.get(replica_id)
        self._last[replica_id] = sent_ms, now_ms
        if last is not None and sent_ms - last[0] < COMPARABLE_MS:
            self._peak_ms = max((now_ms - last[1]) - (sent_ms - last[0]), self._peak_ms or 0.0)

    def forget(self, replica_id: str) -> None:
        self._last.pop(replica_id, None)

    def take_peak_ms(self) -> float | None:
        """The most since the last call, or None if nothing was streamed."""
        peak_ms, self._peak_ms = self._peak_ms, None
        return peak_ms


def allowance_ms(held_ms: float, peak_ms: float, gap_ms: float) -> float:
    """What to keep back after one more peak. It rises at once, and falls slowly."""
    most_ms = MOST_SHARE * gap_ms
    if peak_ms > STALL_RATIO * most_ms:
        return held_ms
    return min(max(held_ms * 0.5 ** (1 / HALF_LIFE_PEAKS), SAFETY * peak_ms), most_ms)


def usable_ms(gap_ms: float, jitter_ms: float) -> float:
    return gap_ms - min(jitter_ms, MOST_SHARE * gap_ms)
