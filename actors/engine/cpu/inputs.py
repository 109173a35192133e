"""Builds a step's input tensors, in place of the C++ functions that only vLLM's CPU build has.

Each function has the name and the arguments of the one in `vllm._cpu_ops` that it replaces.

A batch lists each request's slot in the runner's tables (`slots`) and where its tokens start
(`query_starts`). There are no draft tokens, because the runner refuses speculative decoding.
"""

from typing import Any

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor

Integers = NDArray[np.integer[Any]]


def _token_slots(slots: Tensor, query_starts: Tensor) -> Integers:
    """The slot of each token's request."""
    starts = query_starts.numpy()
    return slots.numpy().repeat(starts[1:] - starts[:-1])


def _tokens(slots: Tensor, query_starts: Tensor, computed: Tensor) -> tuple[Integers, Integers]:
    """The slot of each token's request, and the token's index in that request."""
    rows, starts = slots.numpy(), query_starts.numpy()
    counts = starts[1:] - starts[:-1]
    shifts = computed.numpy()[rows] - starts[:-1]
    return rows.repeat(counts), np.arange(starts[-1]) + shifts.repeat(counts)


def gather_block_table_cpu(
    block_table: Tensor, output: Tensor, slots: Tensor, block_counts: Tensor, padded_rows: int
) -> None:
    """Copies each request's block ids. Stale ids past its length are copied too, but never read."""
    rows = slots.numpy()
    width = block_counts.numpy()[rows].max(initial=0)
    output.numpy()[: len(rows), :width] = block_table.numpy()[rows, :width]


def compute_slot_mapping_cpu(
    block_table: Tensor,
    cache_slots: Tensor,
    slots: Tensor,
    query_starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    padding: int,
) -> None:
    output = cache_slots.numpy()
    output.fill(padding)
    if enabled:
        rows = _token_slots(slots, query_starts)
        blocks, offsets = np.divmod(positions.numpy()[: len(rows)], block_size)
        output[: len(rows)] = block_table.numpy()[rows, blocks] * np.int64(block_size) + offsets


def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,
    slots: Tensor,
    query_starts: Tensor,
    all_token_ids: Tensor,
    prefill_lengths: Tensor,
    computed: Tensor,
) -> None:
    """Copies each chunk's token ids. `next_prefill_tokens` is left alone: only drafters read it."""
    rows, indices = _tokens(slots, query_starts, computed)
    input_ids.numpy()[: len(rows)] = all_token_ids.numpy()[rows, indices]


def prepare_pos_seq_lens_cpu(
    slots: Tensor, query_starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    _, indices = _tokens(slots, query_starts, computed)
    positions.numpy()[: len(indices)] = indices
    ends, output = query_starts.numpy()[1:], lengths.numpy()
    output[: len(ends)] = indices[ends - 1] + 1
    output[len(ends) :] = 0


def prepare_mrope_positions_cpu(
    positions: Tensor,
    prefill_positions: Tensor,
    deltas: Tensor,
    slots: Tensor,
    query_starts: Tensor,
    prefill_lengths: Tensor,
    computed: Tensor,
) -> None:
    """Fills the positions of vLLM's own `RopeState`, when token-major M-RoPE is off."""
    tensors = positions, prefill_positions, deltas, slots, query_starts, prefill_lengths, computed
    _fill_axis_major(*(tensor.numpy() for tensor in tensors))


@njit(cache=True, nogil=True)
def _fill_axis_major(
    positions: Integers,
    table: Integers,
    deltas: Integers,
    slots: Integers,
    query_starts: Integers,
    prefill_lengths: Integers,
    computed: Integers,
) -> None:
    axes = len(positions)
    for row, slot in enumerate(slots):
        start, first = query_starts[row], computed[slot]
        count = query_starts[row + 1] - start
        # With unsigned indices numba skips its check for negative ones, and the loops vectorise.
        for axis in range(axes):
            if first < prefill_lengths[slot]:
                for i in range(count):
                    stored = table[slot * axes + axis, np.uint64(first + i)]
                    positions[axis, np.uint64(start + i)] = stored
            else:
                for i in range(count):
                    positions[axis, np.uint64(start + i)] = first + i + deltas[slot]


def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    slots: Tensor,
    last_sampled: Tensor,
    query_starts: Tensor,
    lengths: Tensor,
    prefill_lengths: Tensor,
    draft_tokens: Tensor,
    logit_starts: Tensor,
    logit_count: int,
    sampled_per_step: int,
) -> Tensor:
    """Inputs each decoding request's last token, and returns the rows that need logits."""
    rows = slots.numpy()
    last = query_starts.numpy()[1:].astype(np.int64) - 1
    decoding = lengths.numpy() > prefill_lengths.numpy()[rows]
    input_ids.numpy()[last[decoding]] = last_sampled.numpy()[rows[decoding], 0]
    return torch.from_numpy(last)


def post_update_cpu(
    slots: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    output_counts: None,
    sampled: Tensor,
    sampled_counts: Tensor,
    rejected_counts: Tensor,
    query_starts: Tensor,
    all_token_ids: Tensor,
    total_lengths: Tensor,
) -> None:
    """Records the step's progress and tokens. A request in mid-prefill has sampled no token."""
    rows, starts, totals = slots.numpy(), query_starts.numpy(), total_lengths.numpy()
    computed.numpy()[rows] += starts[1:] - starts[:-1]
    has_token = sampled_counts.numpy() > 0
    rows, tokens = rows[has_token], sampled.numpy()[has_token, 0]
    last_sampled.numpy()[rows, 0] = tokens
    table = all_token_ids.numpy()
    # A token past the model's length ends its request, and has no place in the table.
    fits = totals[rows] < table.shape[1]
    table[rows[fits], totals[rows[fits]]] = tokens[fits]
    totals[rows] += 1


def get_prompt_logprobs_token_ids_cpu(
    token_count: int, query_starts: Tensor, slots: Tensor, computed: Tensor, all_token_ids: Tensor
) -> Tensor:
    """For each token of the batch, the next one. vLLM ignores the entry for a prompt's last."""
    rows, indices = _tokens(slots, query_starts, computed)
    table = all_token_ids.numpy()
    return torch.from_numpy(table[rows, np.minimum(indices + 1, table.shape[1] - 1)]).long()
