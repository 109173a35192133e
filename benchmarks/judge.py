"""Whether a real stream met its targets, by the simulator's rule."""

from collections.abc import Sequence

from scheduler.messages import Targets
from scheduler.simulation.scoring import SLOW_GAP_SHARE, STALL_GAPS
from scheduler.step_time import StepTime


def is_good(
    prompt_tokens: int,
    first_token_s: float,
    gaps_s: Sequence[float],
    targets: Targets,
    step_time: StepTime,
) -> bool:
    gap_s = targets.gap_for(step_time) / 1000
    return (
        1000 * first_token_s <= targets.first_token_ms(step_time, prompt_tokens)
        and sum(gap > gap_s for gap in gaps_s) <= SLOW_GAP_SHARE * len(gaps_s)
        and max(gaps_s, default=0) <= STALL_GAPS * gap_s
    )
