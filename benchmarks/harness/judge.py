"""Whether a real stream met its targets, by the simulator's rule."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from scheduler.messages import SLOW_GAP_SHARE, STALL_GAPS, Targets
from scheduler.step_time import StepTime

Verdict = Literal["good", "late", "uneven"]


@dataclass(frozen=True)
class Judge:
    targets: Targets
    step_time: StepTime

    def verdict(self, prompt_tokens: int, first_token_s: float, gaps_s: Sequence[float]) -> Verdict:
        if 1000 * first_token_s > self.targets.first_token_ms(self.step_time, prompt_tokens):
            return "late"
        gap_s = self.targets.gap_for(self.step_time) / 1000
        slow_gaps = sum(gap > gap_s for gap in gaps_s)
        stalled = max(gaps_s, default=0) > STALL_GAPS * gap_s
        return "uneven" if stalled or slow_gaps > SLOW_GAP_SHARE * len(gaps_s) else "good"
