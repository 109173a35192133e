"""Rule 7: the time in a step that the decodes leave for prefill. Both sides reckon it this way."""

from scheduler.step_time import StepTime
from scheduler.targets import Targets

# However little time the decodes leave, the most urgent prompt gets the time of this many,
MIN_CHUNK_TOKENS = 16
# or this share of the gap, on a device so slow that they would overrun it.
MIN_CHUNK_SHARE = 0.2
LEAST_PREFILL_SHARE = 0.02

# One long step spoils every short answer in its batch, so overruns have to be very rare.
MARGIN_ERRORS = 4.0
MAX_MARGIN = 1.0


def headroom(step_error: float) -> float:
    """The share of a time limit that can be planned, given how far off predictions are."""
    return 1 / (1 + min(MARGIN_ERRORS * step_error, MAX_MARGIN))


def least_prefill_ms(step_time: StepTime, gap_ms: float) -> float:
    return min(step_time.chunk_ms(0, MIN_CHUNK_TOKENS), MIN_CHUNK_SHARE * gap_ms)


def idle_step_ms(targets: Targets, gap_ms: float) -> float:
    """The longest step when nobody is decoding. It is what a new short prompt may wait for."""
    return max(targets.ttft_ms / 2, 2 * gap_ms)


def step_limit_ms(gap_ms: float, decode_ms: float) -> float:
    """The longest step beside decodes that take `decode_ms` by themselves."""
    # Once they miss the target, starving the prompts would not bring it back.
    return gap_ms if decode_ms <= gap_ms else 2 * decode_ms


def prefill_share(spare_ms: float, decode_ms: float) -> float:
    """The part of a replica's time that goes to prefill when its steps are full."""
    return max(spare_ms / (spare_ms + decode_ms), LEAST_PREFILL_SHARE)
