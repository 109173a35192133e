"""Token-major positions for vLLM's CPU runner."""

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor

from actors.engine.cpu.simd import pointer
from actors.engine.mrope.state import ADDRESS, DELTA, LENGTH, TokenMajorState


@njit(cache=True, nogil=True)
def _fill(
    positions: NDArray[np.int64],
    table: NDArray[np.int64],
    slots: NDArray[np.int64],
    query_starts: NDArray[np.int32],
    computed: NDArray[np.int32],
) -> None:
    axes, output = positions.shape[1], positions.reshape(-1)
    for row, slot in enumerate(slots):
        run = pointer(table[slot, ADDRESS], np.int32(0))
        start, end, first = query_starts[row], query_starts[row + 1], computed[slot]
        stored = min(max(table[slot, LENGTH] - first, 0), end - start)
        for i in range(stored * axes):
            output[np.uint64(start * axes + i)] = run[first * axes + i]
        offset = first - start + table[slot, DELTA]
        for token in range(start + stored, end):
            for axis in range(axes):
                output[np.uint64(token * axes + axis)] = token + offset


class CpuState(TokenMajorState):
    def prepare_positions(
        self,
        idx_mapping: Tensor,
        query_start_loc: Tensor,
        prefill_lens: Tensor,
        num_computed_tokens: Tensor,
    ) -> None:
        batch = idx_mapping.numpy(), query_start_loc.numpy(), num_computed_tokens.numpy()
        _fill(self.positions.numpy(), self._table, *batch)

    def _make_run(self, positions: Tensor) -> Tensor:
        return torch.from_numpy(np.stack(positions.numpy(), axis=1, dtype=np.int32))
