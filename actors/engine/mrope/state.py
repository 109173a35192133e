"""What the CPU and CUDA replacements for vLLM's `RopeState` share. Method names are vLLM's."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

# The columns of the table, which has a row for each request slot.
ADDRESS, LENGTH, DELTA = range(3)


class MropeModel(Protocol):
    def get_mrope_input_positions(
        self, input_tokens: list[int], mm_features: list[Any]
    ) -> tuple[Tensor, int]:
        """A prompt's positions as `[axes, tokens]`, and the delta for the tokens after it."""


class TokenMajorState:
    """Positions of the live requests.

    A prompt with media has a "run": an int32 tensor of its positions, `[tokens, axes]`. The table
    has the run's address and length. Every other token's position, on each axis, is its index plus
    the request's delta.
    """

    def __init__(self, axes: int, max_requests: int, max_tokens: int, device: torch.device) -> None:
        self.num_dims = axes
        self.device = device
        # CUDA graphs capture views of this buffer, so it is never replaced.
        self.positions = torch.zeros((max_tokens, axes), dtype=torch.int64, device=device)
        self._table = np.zeros((max_requests, 3), np.int64)
        self._table_changed = False
        self._runs: dict[int, Tensor] = {}

    @property
    def nbytes(self) -> int:
        runs = sum(run.nbytes for run in self._runs.values())
        return self.positions.nbytes + self._table.nbytes + runs

    def init_prefill_positions(
        self,
        req_idx: int,
        model: MropeModel,
        prefill_token_ids: list[int],
        mm_features: Sequence[Any],
        position_delta: int | None = None,
    ) -> None:
        """vLLM passes `position_delta` when another instance has prefilled the prompt's media."""
        if mm_features:
            positions, delta = model.get_mrope_input_positions(prefill_token_ids, list(mm_features))
            # A model that prunes video may count tokens that the prompt no longer has.
            self.update_prefill_positions(req_idx, positions[:, : len(prefill_token_ids)], delta)
        else:
            self.release(req_idx)
            self._table[req_idx, DELTA] = position_delta or 0

    def update_prefill_positions(self, req_idx: int, positions: Tensor, delta: int) -> None:
        run = self._runs[req_idx] = self._make_run(positions)
        self._table[req_idx] = run.data_ptr(), len(run), delta
        self._table_changed = True

    def release(self, req_idx: int) -> None:
        self._runs.pop(req_idx, None)
        self._table[req_idx] = 0
        self._table_changed = True

    def read_prefill_positions(self, req_idx: int, length: int) -> Tensor:
        """Returns `[axes, length]`. Only the video pruner calls this, for prompts with media."""
        return self._runs[req_idx][:length].T

    def get_prefill_delta(self, req_idx: int) -> int:
        return int(self._table[req_idx, DELTA])

    def get_positions(self, num_tokens: int) -> Tensor:
        """The step's positions, in the `[axes, tokens]` shape that the model expects."""
        return self.positions[:num_tokens].T

    def _make_run(self, positions: Tensor) -> Tensor:
        """`[axes, tokens]` positions as a new, contiguous `[tokens, axes]` run on the device."""
        raise NotImplementedError
