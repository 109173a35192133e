"""How long the device takes over a step, before noise."""

from dataclasses import dataclass

from benchmarks.harness.modelled_gpu.options import Speculation
from scheduler.simulation.curve import StepCurve
from scheduler.step_time import StepShape


@dataclass(frozen=True)
class StepCost:
    curve: StepCurve
    speculation: Speculation | None = None

    def step_ms(self, shape: StepShape, verified_drafts: int = 0, next_drafts: int = 0) -> float:
        """`verified_drafts` is the batch's total; `next_drafts` is how many each request gets."""
        # A draft goes through the model like one more decode, and shares its request's KV reads.
        model_ms = self.curve.step_ms(shape._replace(decodes=shape.decodes + verified_drafts))
        if self.speculation is None:
            return model_ms
        # The drafter's first pass covers the whole step even when no draft is wanted, because its
        # own KV cache must keep up. Each further draft takes a pass with one token per request.
        further = StepShape(decodes=max(shape.decodes, 1), context_tokens=shape.context_tokens)
        further_ms = max(next_drafts - 1, 0) * self.curve.step_ms(further)
        return model_ms + self.speculation.pass_cost * (model_ms + further_ms)
