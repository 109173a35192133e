"""Whether a real stream met its targets, from its client's timings."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from scheduler.targets import DeviceSpeed, Pace, Targets, Verdict


@dataclass(frozen=True)
class Judge:
    targets: Targets
    step_time: DeviceSpeed

    def verdict(self, prompt_tokens: int, first_token_s: float, gaps_s: Sequence[float]) -> Verdict:
        due_ms = self.targets.first_token_ms(self.step_time, prompt_tokens)
        pace = Pace(0.0, due_ms, self.targets.gap_for(self.step_time))
        # Tokens that came together, as accepted drafts do, are one delivery with one gap.
        for at_s in itertools.accumulate(filter(None, gaps_s), initial=first_token_s):
            pace.token(1000 * at_s)
        return pace.verdict
