"""Token-major positions for vLLM's GPU runner. This file needs only torch and triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from actors.engine.mrope.state import TokenMajorState

BLOCK_TOKENS = 256


@triton.jit
def _fill(  # type: ignore[no-untyped-def]  # Triton gives annotations a meaning of its own.
    positions,
    table,
    slots,
    query_starts,
    token_indices,
    AXES: tl.constexpr,
    PADDED_AXES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program for each request in the batch."""
    row = tl.program_id(0)
    entry = table + 3 * tl.load(slots + row)
    run = tl.load(entry).to(tl.pointer_type(tl.int32))
    length = tl.load(entry + 1)
    delta = tl.load(entry + 2)
    end = tl.load(query_starts + row + 1)
    axes = tl.arange(0, PADDED_AXES)[None, :]
    for first in range(tl.load(query_starts + row), end, BLOCK):
        tokens = first + tl.arange(0, BLOCK)[:, None]
        indices = tl.load(token_indices + tokens, mask=tokens < end, other=0)
        wanted = (tokens < end) & (axes < AXES)
        in_run = indices < length
        stored = tl.load(run + indices * AXES + axes, mask=wanted & in_run, other=0)
        # A negative delta from another instance could put the first tokens below position 0.
        counted = tl.maximum(indices + delta, 0)
        values = tl.where(in_run, stored.to(tl.int64), counted)
        tl.store(positions + tokens * AXES + axes, values, mask=wanted)


class CudaState(TokenMajorState):
    """Every copy and kernel is queued on the current stream, and the host waits for none of them.

    torch's allocators reuse a freed run, or a pinned buffer, only after the work queued on it.
    """

    def __init__(self, axes: int, max_requests: int, max_tokens: int, device: torch.device) -> None:
        super().__init__(axes, max_requests, max_tokens, device)
        self._device_table = torch.zeros(self._table.shape, dtype=torch.int64, device=device)
        self._pinned = device.type == "cuda"

    def apply_staged_writes(self) -> None:
        if self._table_changed:
            snapshot = torch.empty(self._table.shape, dtype=torch.int64, pin_memory=self._pinned)
            snapshot.numpy()[:] = self._table
            self._device_table.copy_(snapshot, non_blocking=True)
            self._table_changed = False

    def prepare_positions(
        self,
        idx_mapping: Tensor,
        query_start_loc: Tensor,
        prefill_lens: Tensor,
        input_positions: Tensor,
    ) -> None:
        # vLLM applies writes only when a request joins. They are also needed after one leaves: a
        # dummy batch may use its slot, and must not find the address of a freed run there.
        self.apply_staged_writes()
        _fill[(len(idx_mapping),)](
            self.positions,
            self._device_table,
            idx_mapping,
            query_start_loc,
            input_positions,
            AXES=self.num_dims,
            PADDED_AXES=triton.next_power_of_2(self.num_dims),
            BLOCK=BLOCK_TOKENS,
        )

    def _make_run(self, positions: Tensor) -> Tensor:
        pinned = self._pinned and positions.is_cpu
        shape = positions.shape[::-1]
        run = torch.empty(shape, dtype=torch.int32, device=positions.device, pin_memory=pinned)
        return run.copy_(positions.T).to(self.device, non_blocking=True)
