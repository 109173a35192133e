"""Causal attention that reads the paged KV cache where it lies, for decodes and prefills alike.

Within a block, each KV head's tokens are stored in slabs of 16: the keys as `[head_size, 16]`,
then the values as `[16, head_size]`. Both products of attention are then sums of a number times a
vector, with no shuffling between lanes. Query rows, one per token and head, go four at a time, so
heads that share a KV head read it once.
"""

from typing import NamedTuple

import numpy as np
from numba import njit, prange
from numpy.typing import NDArray

from actors.engine.cpu.simd import (
    LANES,
    Element,
    Pointer,
    Vector,
    exp,
    largest_lane,
    load,
    load_splat,
    maximum,
    pointer,
    prefetch,
    splat,
    store,
    sum_of_lanes,
)

TILE_ROWS = 4

Floats = NDArray[np.float32]
Tile = tuple[Vector, Vector, Vector, Vector]


class Layer(NamedTuple):
    """One attention layer's sizes."""

    heads: int
    kv_heads: int
    head_size: int
    block_size: int
    block_stride: int
    window: int
    """How many tokens a query sees, itself included."""
    scale: float
    soft_cap: float
    """0 for none."""


@njit(error_model="numpy")
def _slab_offset(layer: Layer, block: int, kv_head: int, first_token: int) -> int:
    within_block = kv_head * layer.block_size + first_token % layer.block_size
    return block * layer.block_stride + within_block * 2 * layer.head_size


@njit(cache=True, nogil=True, error_model="numpy")
def write_cache(
    element: Element,
    sizes: tuple[int, int, int, int, int, int, float, float],
    cache_address: int,
    key_address: int,
    key_stride: int,
    value_address: int,
    value_stride: int,
    slots: NDArray[np.int64],
) -> None:
    """Store each token's keys and values in its slot. A negative slot is padding."""
    layer = Layer(*sizes)
    cache = pointer(cache_address, element)
    keys, values = pointer(key_address, element), pointer(value_address, element)
    size = layer.head_size
    for token, slot in enumerate(slots):
        if slot < 0:
            continue
        lane = slot % LANES
        for head in range(layer.kv_heads):
            slab = _slab_offset(layer, slot // layer.block_size, head, slot - lane)
            for i in range(size):
                cache[slab + i * LANES + lane] = keys[token * key_stride + head * size + i]
            for i in range(size):
                value = values[token * value_stride + head * size + i]
                cache[slab + (LANES + lane) * size + i] = value


@njit(inline="always")
def _add_outer(tile: Tile, left: Floats, column: int, right: Vector) -> Tile:
    width = left.shape[1]
    return (
        tile[0] + load_splat(left, column) * right,
        tile[1] + load_splat(left, column + width) * right,
        tile[2] + load_splat(left, column + 2 * width) * right,
        tile[3] + load_splat(left, column + 3 * width) * right,
    )


@njit(inline="always")
def _add_product(
    out: Floats,
    out_column: int,
    left: Floats,
    left_column: int,
    right: Pointer,
    start: int,
    stride: int,
    depth: int,
) -> None:
    """Add to 16 columns of `out` the product of `depth` columns of `left` and rows of `right`."""
    # Two sets of sums, because four alone would each wait for their previous addition.
    even = odd = (splat(0), splat(0), splat(0), splat(0))
    for pair in range(depth >> 1):
        i = 2 * pair
        even = _add_outer(even, left, left_column + i, load(right, start + i * stride))
        odd = _add_outer(odd, left, left_column + i + 1, load(right, start + (i + 1) * stride))
    if depth & 1:
        i = depth - 1
        even = _add_outer(even, left, left_column + i, load(right, start + i * stride))
    for row in range(TILE_ROWS):
        at = row * out.shape[1] + out_column
        store(out, at, load(out, at) + even[row] + odd[row])


@njit(error_model="numpy")
def _softmax_numerators(scores: Floats, first: int, last: int, soft_cap: float) -> float:
    """Turn one row's scores into weights, 0 outside `first` to `last`, and return their sum."""
    if soft_cap:
        cap, one = splat(soft_cap), splat(1)
        for i in range(0, len(scores), LANES):
            growth = exp(load(scores, i) * splat(2 / soft_cap))
            store(scores, i, cap * ((growth - one) / (growth + one)))
    scores[:first] = -np.inf
    scores[last + 1 :] = -np.inf
    highest = splat(-np.inf)
    for i in range(0, len(scores), LANES):
        highest = maximum(highest, load(scores, i))
    highest = splat(largest_lane(highest))
    total = splat(0)
    for i in range(0, len(scores), LANES):
        weights = exp(load(scores, i) - highest)
        store(scores, i, weights)
        total += weights
    return sum_of_lanes(total)


@njit(error_model="numpy")
def _attend_tile(
    layer: Layer,
    cache: Pointer,
    blocks: NDArray[np.int32],
    kv_head: int,
    rows: Floats,
    positions: NDArray[np.int64],
    scratch: Floats,
) -> None:
    """Replace four scaled queries, at ascending positions, with what they attend to."""
    size = layer.head_size
    begin = max(0, positions[0] + 1 - layer.window) // LANES * LANES
    length = positions[-1] + 1 - begin
    slabs = (length + LANES - 1) // LANES
    scores = scratch[: TILE_ROWS * slabs * LANES].reshape(TILE_ROWS, slabs * LANES)
    offsets = np.empty(slabs, np.int64)
    for slab in range(slabs):
        token = begin + slab * LANES
        offsets[slab] = _slab_offset(layer, blocks[token // layer.block_size], kv_head, token)

    scores[:] = 0
    for slab in range(slabs):
        _add_product(scores, slab * LANES, rows, 0, cache, offsets[slab], LANES, size)

    totals = np.empty(TILE_ROWS, np.float32)
    for row in range(TILE_ROWS):
        last = positions[row] - begin
        first = max(0, last + 1 - layer.window)
        totals[row] = _softmax_numerators(scores[row], first, last, layer.soft_cap)

    rows[:] = 0
    for slab in range(slabs):
        # Slots past the last token hold another request's values, which may not be finite.
        tokens = min(LANES, length - slab * LANES)
        values = offsets[slab] + LANES * size
        for i in range(0, size, LANES):
            _add_product(rows, i, scores, slab * LANES, cache, values + i, size, tokens)
    for row in range(TILE_ROWS):
        for i in range(row * size, (row + 1) * size, LANES):
            store(rows, i, load(rows, i) * splat(1 / totals[row]))


@njit(error_model="numpy")
def _attend_share(
    layer: Layer,
    cache: Pointer,
    queries: Pointer,
    query_stride: int,
    output: Pointer,
    query_starts: NDArray[np.int32],
    lengths: NDArray[np.int32],
    block_table: NDArray[np.int32],
    thread: int,
    threads: int,
) -> None:
    """One thread's work. Tiles are dealt out in turn, because later tokens cost more."""
    size, group = layer.head_size, layer.heads // layer.kv_heads
    rows = np.empty((TILE_ROWS, size), np.float32)
    positions = np.empty(TILE_ROWS, np.int64)
    targets = np.empty(TILE_ROWS, np.int64)
    scratch = np.empty(TILE_ROWS * (lengths.max() + LANES), np.float32)
    dealt = 0
    for request, length in enumerate(lengths):
        start, end = query_starts[request], query_starts[request + 1]
        for kv_head in range(layer.kv_heads):
            for first_row in range(start * group, end * group, TILE_ROWS):
                dealt += 1
                if dealt % threads != thread:
                    continue
                for row in range(TILE_ROWS):
                    # A short tile repeats its last row.
                    token, member = divmod(min(first_row + row, end * group - 1), group)
                    column = (kv_head * group + member) * size
                    positions[row] = length - (end - token)
                    targets[row] = token * layer.heads * size + column
                    for i in range(0, size, LANES):
                        query = load(queries, token * query_stride + column + i)
                        store(rows, row * size + i, query * splat(layer.scale))
                _attend_tile(layer, cache, block_table[request], kv_head, rows, positions, scratch)
                for row in range(TILE_ROWS):
                    for i in range(0, size, LANES):
                        store(output, targets[row] + i, load(rows, row * size + i))


@njit(cache=True, nogil=True, parallel=True)
def attend(
    element: Element,
    sizes: tuple[int, int, int, int, int, int, float, float],
    cache_address: int,
    query_address: int,
    query_stride: int,
    output_address: int,
    query_starts: NDArray[np.int32],
    lengths: NDArray[np.int32],
    block_table: NDArray[np.int32],
    threads: int,
) -> None:
    """Attention for a whole batch, whose keys and values are already in the cache.

    `sizes` is a `Layer` as a plain tuple, which numba recognises many times faster.
    """
    for thread in prange(threads):
        _attend_share(
            Layer(*sizes),
            pointer(cache_address, element),
            pointer(query_address, element),
            query_stride,
            pointer(output_address, element),
            query_starts,
            lengths,
            block_table,
            np.int64(thread),
            threads,
        )
