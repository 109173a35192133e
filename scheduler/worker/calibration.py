"""The synthetic requests from which a worker learns its step time, before any real ones."""

from collections.abc import Iterator
from typing import NamedTuple

from scheduler.step_time import StepShape, StepTime, attention_pairs
from scheduler.tuning import TUNING
from scheduler.worker.fitting import StepTimer

# A GPU reports a step's time two steps later. Each round ends with enough decode steps for all its
# prefill steps to be timed before the next round is chosen.
OUTPUT_TOKENS = 4
DEEPEST_TOKENS = 16_384


class Round(NamedTuple):
    """Requests to run together, to their end. No two prompts may share a prefix."""

    prompts: int
    prompt_tokens: int
    chunk_tokens: int
    """The prefill that each step gets."""
    output_tokens: int = OUTPUT_TOKENS
    ranks: int = 1
    """The first this many ranks each run all of these requests. Any others step with none."""

    def steps(self) -> Iterator[StepShape]:
        """The steps that these requests make on a rank, first come first served."""
        computed, generated = 0, list[int]()
        total = self.prompts * self.prompt_tokens
        while generated or computed < total:
            decodes = len(generated)
            context_tokens = decodes * self.prompt_tokens + sum(generated)
            tokens, pairs = min(self.chunk_tokens, total - computed), 0.0
            generated = [count + 1 for count in generated]
            end = computed + tokens
            while computed < end:
                start = computed % self.prompt_tokens
                chunk = min(self.prompt_tokens - start, end - computed)
                pairs += attention_pairs(start, chunk)
                computed += chunk
                generated += [1] * (start + chunk == self.prompt_tokens)
            generated = [count for count in generated if count < self.output_tokens]
            yield StepShape(tokens, decodes, context_tokens, pairs)

    def cost_ms(self, step_time: StepTime) -> float:
        return sum(step_time.together_ms([shape] * self.ranks) for shape in self.steps())


def rounds(
    timer: StepTimer, chunk_size: int, longest_prompt: int, max_sequences: int
) -> Iterator[Round]:
    """Run each round through `timer.observe` before asking for the next."""
    # The first steps pay for lazy initialisation, and say nothing of the later ones.
    yield Round(1, 8, 8, ranks=timer.ranks)
    timer.begin_calibration()
    for round_ in _timed_rounds(timer, chunk_size, longest_prompt, max_sequences):
        yield round_
        timer.fit()
    timer.end_calibration()


def _timed_rounds(
    timer: StepTimer, chunk_size: int, longest_prompt: int, max_sequences: int
) -> Iterator[Round]:
    """Each kind of round grows until it has used its share of the time.

    So a GPU is measured on long prompts and large batches, and a CPU is done just as soon.
    """

    def affordable(round_: Round, share: float) -> bool:
        return timer.total_ms + round_.cost_ms(timer.step_time) <= share * TUNING.calibration_ms

    yield Round(min(2, max_sequences), 8, 8)

    # The cost of a step's tokens, from small chunks to the largest.
    size = 32
    while size <= min(chunk_size, longest_prompt):
        # Sizes that take about a gap are used most, so they are timed twice.
        twice = size * 2 <= longest_prompt and timer.full_step_tokens * 2 >= size
        round_ = Round(1, size * (1 + twice), size)
        if size > 32 and not affordable(round_, 0.4):
            break
        yield round_
        if twice and timer.ranks > 1:
            # The same tokens, spread over all ranks, tell a rank's own time from the experts'.
            each = -(-size // timer.ranks)
            yield Round(1, 2 * each, each, ranks=timer.ranks)
        size *= 2 if size >= 128 else 4

    # The cost of attention, from full steps deep into a long prompt.
    full = min(timer.full_step_tokens, chunk_size)
    tokens = min(DEEPEST_TOKENS, longest_prompt)
    while tokens > 2 * full and not affordable(Round(1, tokens, full), 0.62):
        tokens = tokens * 3 // 4
    if tokens > 2 * full:
        yield Round(1, tokens, full)

    # The cost of a batch. Its prompts take two steps, so that the second has decodes beside it.
    batch = 8
    while batch <= max_sequences:
        round_ = Round(batch, 4, min(batch * 3, chunk_size), ranks=timer.ranks)
        if batch > 8 and not affordable(round_, 0.85):
            break
        yield round_
        batch = batch * 4 if batch * 4 <= max_sequences or batch == max_sequences else max_sequences

    # The cost of the decodes' context, from streams that stay while more prompts come in.
    prompts, tokens = min(32, max_sequences), min(full, longest_prompt)
    while prompts > 2 and not affordable(Round(prompts, tokens, full, prompts), 1):
        prompts = prompts * 3 // 4
    if prompts > 2 and tokens + prompts <= longest_prompt:
        yield Round(prompts, tokens, full, prompts)
