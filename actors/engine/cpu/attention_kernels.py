"""Causal attention that reads the paged KV cache in place, for decodes and prefills alike.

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
NO_SLAB = -(2**32)
"""The offset of a slab that does not exist. It stays negative when a slab's size is added."""

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]
Pair = tuple[int, int]
Tile = tuple[Vector, Vector, Vector, Vector]

# The inner functions allocate nothing, so they can do without numba's runtime (`_nrt`). That saves
# an atomic reference count update for every array that they pass on.
_inner = njit(error_model="numpy", _nrt=False)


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
    """The limit on attention scores, or 0 for no limit."""


@_inner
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
    slots: Integers,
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


@_inner
def _load_tile(matrix: Floats, column: int) -> Tile:
    width = matrix.shape[1]
    return (
        load(matrix, column),
        load(matrix, column + width),
        load(matrix, column + 2 * width),
        load(matrix, column + 3 * width),
    )


@_inner
def _add_outer(tile: Tile, left: Floats, column: int, right: Vector) -> Tile:
    width = left.shape[1]
    return (
        tile[0] + load_splat(left, column) * right,
        tile[1] + load_splat(left, column + width) * right,
        tile[2] + load_splat(left, column + 2 * width) * right,
        tile[3] + load_splat(left, column + 3 * width) * right,
    )


@njit(inline="always")
def _add_products(
    out: Floats,
    out_columns: Pair,
    left: Floats,
    left_column: int,
    depth: int,
    cache: Pointer,
    starts: Pair,
    stride: int,
    fetch: int,
) -> None:
    """Multiply `depth` columns of `left` by two cached `[depth, 16]` matrices, and add to `out`.

    Two at once keep the multipliers busy; to do one, give it twice. Meanwhile, as many elements
    are fetched from memory as are read, from offset `fetch` on.
    """
    first, second = _load_tile(out, out_columns[0]), _load_tile(out, out_columns[1])
    for i in range(depth):
        if fetch >= 0:
            prefetch(cache, fetch + 2 * i * LANES)
            prefetch(cache, fetch + (2 * i + 1) * LANES)
        first = _add_outer(first, left, left_column + i, load(cache, starts[0] + i * stride))
        second = _add_outer(second, left, left_column + i, load(cache, starts[1] + i * stride))
    for row in range(TILE_ROWS):
        store(out, row * out.shape[1] + out_columns[0], first[row])
        store(out, row * out.shape[1] + out_columns[1], second[row])


@_inner
def _softmax(scores: Floats, first: int, last: int, soft_cap: float) -> None:
    """Turn one row's scores into weights that sum to 1, and are 0 outside `first` to `last`."""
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
    share = splat(1 / sum_of_lanes(total))
    for i in range(0, len(scores), LANES):
        store(scores, i, load(scores, i) * share)


@_inner
def _first_slab(layer: Layer, position: int) -> int:
    """The first slab that the token at `position` can see."""
    return max(0, position + 1 - layer.window) // LANES


@_inner
def _locate(
    layer: Layer, blocks: NDArray[np.int32], kv_head: int, first: int, last: int, out: Integers
) -> None:
    """Fill `out` with the offsets of the slabs from `first` to `last`, and then with `NO_SLAB`."""
    for i in range(len(out)):
        token = (first + i) * LANES
        if first + i <= last:
            out[i] = _slab_offset(layer, blocks[token // layer.block_size], kv_head, token)
        else:
            out[i] = NO_SLAB


@_inner
def _attend_tile(
    layer: Layer,
    cache: Pointer,
    slabs: Integers,
    upcoming: Integers,
    rows: Floats,
    positions: Integers,
    scores: Floats,
) -> None:
    """Replace four scaled queries with what they attend to.

    `positions` ascend, and count from the first of `slabs`. The first half of `upcoming` is fetched
    from memory while the keys are multiplied, and the second while the values are.
    """
    size, count = layer.head_size, len(slabs)
    half_slab = LANES * size
    for row in range(TILE_ROWS):
        for slab in range(count):
            store(scores, row * scores.shape[1] + slab * LANES, splat(0))
    for a in range(0, count, 2):
        b = min(a + 1, count - 1)
        columns, keys = (a * LANES, b * LANES), (slabs[a], slabs[b])
        _add_products(scores, columns, rows, 0, size, cache, keys, LANES, upcoming[a // 2])

    for row in range(TILE_ROWS):
        first = max(0, positions[row] + 1 - layer.window)
        _softmax(scores[row, : count * LANES], first, positions[row], layer.soft_cap)

    rows[:] = 0
    for slab in range(count):
        # Slots past the last token hold another request's values, which may not be finite.
        tokens = min(LANES, positions[-1] + 1 - slab * LANES)
        ahead = upcoming[(count + slab) // 2] + (count + slab) % 2 * half_slab
        for a in range(0, size, 2 * LANES):
            b = min(a + LANES, size - LANES)
            values = slabs[slab] + half_slab + a, slabs[slab] + half_slab + b
            fetch = ahead + a * LANES
            _add_products(rows, (a, b), scores, slab * LANES, tokens, cache, values, size, fetch)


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
    """One thread's work. Threads take tiles round-robin, because later tokens cost more."""
    size, group = layer.head_size, layer.heads // layer.kv_heads
    tiles = [
        (request, kv_head, first_row)
        for request in range(len(lengths))
        for kv_head in range(layer.kv_heads)
        for first_row in range(
            query_starts[request] * group, query_starts[request + 1] * group, TILE_ROWS
        )
    ][thread::threads]
    most_slabs = lengths.max() // LANES + 1
    slabs, upcoming = np.empty(most_slabs, np.int64), np.empty(most_slabs, np.int64)
    positions, targets = np.empty(TILE_ROWS, np.int64), np.empty(TILE_ROWS, np.int64)
    rows = np.empty((TILE_ROWS, size), np.float32)
    scores = np.empty((TILE_ROWS, most_slabs * LANES), np.float32)

    for index, (request, kv_head, first_row) in enumerate(tiles):
        end = query_starts[request + 1]
        first = _first_slab(layer, lengths[request] - end + first_row // group)
        for row in range(TILE_ROWS):
            # A short tile repeats its last row.
            token, member = divmod(min(first_row + row, end * group - 1), group)
            column = (kv_head * group + member) * size
            positions[row] = lengths[request] - end + token - first * LANES
            targets[row] = token * layer.heads * size + column
            for i in range(0, size, LANES):
                query = load(queries, token * query_stride + column + i)
                store(rows, row * size + i, query * splat(layer.scale))
        count = positions[-1] // LANES + 1
        _locate(layer, block_table[request], kv_head, first, first + count - 1, slabs[:count])

        # A decode reads each slab once, and would spend most of its time waiting for memory.
        next_request, next_head, _ = tiles[min(index + 1, len(tiles) - 1)]
        if (next_request, next_head) == (request, kv_head):
            upcoming[:count] = NO_SLAB
        else:
            last = lengths[next_request] - 1
            span = _first_slab(layer, last), last // LANES
            _locate(layer, block_table[next_request], next_head, *span, upcoming[:count])

        _attend_tile(layer, cache, slabs[:count], upcoming, rows, positions, scores)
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
