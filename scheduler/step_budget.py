"""How much of a step's time is left for prefill. Workers and admission both reckon it this way."""

from scheduler.step_time import StepTime
from scheduler.targets import QUIET_STEPS_PER_GAP, Targets
from scheduler.tuning import TUNING


def headroom(step_error: float) -> float:
    """The share of a time limit that can be planned, given how far off predictions are."""
    return 1 / (1 + min(TUNING.margin_errors * step_error, TUNING.max_margin))


def least_prefill_ms(step_time: StepTime, gap_ms: float) -> float:
    """The time that the most urgent prompt gets in a step, however little the decodes leave."""
    return min(step_time.chunk_ms(0, TUNING.min_chunk_tokens), TUNING.min_chunk_share * gap_ms)


def idle_step_ms(targets: Targets, gap_ms: float) -> float:
    """The longest step when nobody is decoding. A new short prompt may have to wait this long."""
    return max(targets.tightest_ttft_ms / 2, 2 * gap_ms)


def best_effort_step_ms(targets: Targets, step_time: StepTime) -> float:
    """The longest that best-effort work may make a step. A new prompt may wait for two of them."""
    return max(targets.tightest_ttft_ms / 4, QUIET_STEPS_PER_GAP * step_time.quiet_ms)


def step_limit_ms(gap_ms: float, decode_ms: float) -> float:
    """The longest step beside decodes that take `decode_ms` by themselves."""
    # Once the decodes alone miss the target, starving the prompts would not bring it back.
    return gap_ms if decode_ms <= gap_ms else 2 * decode_ms


def prefill_share(spare_ms: float, decode_ms: float) -> float:
    """The part of a replica's time that goes to prefill when its steps are full."""
    return max(spare_ms / (spare_ms + decode_ms), TUNING.min_prefill_share)
