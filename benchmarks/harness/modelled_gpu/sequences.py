"""What the device remembers of each request, and how it samples, drafts and verifies tokens."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from vllm.v1.core.sched.output import NewRequestData

from benchmarks.harness.modelled_tokens import WORDS, digest_of, extended, likeliest

Bitmasks = NDArray[np.int32]
"""A grammar's allowed tokens: a row for the next position, and one for each draft after it."""


class DeviceSequence:
    """One request, from when it is scheduled until it ends or is preempted.

    Under asynchronous scheduling the scheduler counts drafts in flight as accepted, so only this
    object knows the true position. It is also what catches a scheduler that skips or repeats one.
    """

    def __init__(self, request: NewRequestData) -> None:
        self.request = request
        self.prefill_tokens = self.tokens = len(request.prefill_token_ids)
        self.computed_tokens: int = request.num_computed_tokens
        self.digest = digest_of(request.prefill_token_ids, request.sampling_params.seed or 0)
        self.drafts: list[int] = []
        self._rejected_drafts = 0

    def compute(self, start: int, tokens: int) -> None:
        """Computes `tokens` known tokens, which the scheduler believes to begin at `start`."""
        computed = self.computed_tokens
        assert start in (computed, computed + self._rejected_drafts), (
            f"{self.request.req_id} was scheduled from token {start}, but is at {computed}"
        )
        assert computed + tokens <= self.tokens, f"{self.request.req_id} was scheduled past its end"
        self.computed_tokens += tokens

    def sample(self, scheduled_drafts: Sequence[int], masks: Bitmasks | None) -> list[int]:
        """The drafts that prove right, and one token more: the same tokens as without drafts."""
        # The scheduler's drafts may be placeholders. With a grammar they are the ones that the
        # masks were made for, so no others can be accepted.
        drafts = self.drafts[: len(scheduled_drafts)] if masks is None else scheduled_drafts
        sampled = [self._append(None if masks is None else masks[0])]
        for row, draft in enumerate(drafts, start=1):
            if draft != sampled[-1]:
                break
            sampled.append(self._append(None if masks is None else masks[row]))
        accepted = len(sampled) - 1
        self.computed_tokens += accepted
        self._rejected_drafts = len(scheduled_drafts) - accepted
        return sampled

    def draft(self, count: int, acceptance: float) -> None:
        """Guesses the next tokens. Whether a guess is right depends only on the text before it."""
        self.drafts, digest = [], self.digest
        for position in range(self.tokens, self.tokens + count):
            is_right = digest // WORDS % 10_000 < acceptance * 10_000
            self.drafts.append(likeliest(digest if is_right else digest + 1))
            digest = extended(digest, self.drafts[-1], position)

    def _append(self, mask: Bitmasks | None) -> int:
        token = likeliest(self.digest)
        if mask is not None:
            allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
            if token not in allowed:
                token = int(allowed[self.digest % len(allowed)])
        self.digest = extended(self.digest, token, self.tokens)
        self.tokens += 1
        return token
