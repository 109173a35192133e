"""Allows for the time that tokens spend between an engine's plan and the gateway."""

from dataclasses import dataclass

from scheduler.tuning import TUNING


@dataclass(slots=True)
class Lag:
    """Holds what admission keeps back from the two targets. `Lag(0, 0)` is instant delivery."""

    first_token_gaps: float = TUNING.lag_gaps
    """The fixed delay of a first token, in gap targets."""
    jitter_ms: float = TUNING.first_jitter_ms
    """The part of each gap that is reserved, because one token may be delayed more than another."""

    def planned_ms(self, allowed_ms: float, gap_ms: float) -> float:
        """The time that plans may use, of the time that a first token is allowed."""
        lag_ms = min(self.first_token_gaps * gap_ms, TUNING.max_lag_share * allowed_ms)
        return TUNING.deadline_share * allowed_ms - lag_ms

    def observe_jitter(self, peak_ms: float, gap_ms: float) -> None:
        """Takes in a gateway's latest peak. The reserve rises at once, and falls slowly."""
        most_ms = TUNING.max_jitter_share * gap_ms
        if peak_ms <= TUNING.jitter_stall_ratio * most_ms:
            faded_ms = self.jitter_ms * 0.5 ** (1 / TUNING.jitter_half_life_peaks)
            self.jitter_ms = min(max(faded_ms, TUNING.jitter_safety * peak_ms), most_ms)


def usable_ms(gap_ms: float, jitter_ms: float) -> float:
    """The part of the gap target that a step may take."""
    return gap_ms - min(jitter_ms, TUNING.max_jitter_share * gap_ms)
