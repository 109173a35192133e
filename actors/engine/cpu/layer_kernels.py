"""The element-wise steps of a decoder layer, each as one pass over memory.

In plain torch each is a dozen small operations, which together cost a decode step more than its
matrix products do. Every width here is a multiple of 16.
"""

import numpy as np
from numba import njit

from actors.engine.cpu.simd import LANES, Element, exp, load, pointer, splat, store, sum_of_lanes


@njit(cache=True, nogil=True, error_model="numpy")
def rms_norm(
    element: Element,
    output_address: int,
    input_address: int,
    residual_address: int,
    weight_address: int,
    size: int,
    width: int,
    epsilon: float,
) -> None:
    """Normalise each row. With a residual, add the input to that first, and normalise the sum."""
    output, inputs = pointer(output_address, element), pointer(input_address, element)
    weight = pointer(weight_address, element)
    source = pointer(residual_address or input_address, element)
    for row in range(0, size, width):
        squares = splat(0)
        for i in range(row, row + width, LANES):
            if residual_address:
                store(source, i, load(source, i) + load(inputs, i))
            squares += load(source, i) * load(source, i)
        scale = splat(1 / np.sqrt(sum_of_lanes(squares) / width + epsilon))
        for i in range(0, width, LANES):
            store(output, row + i, load(source, row + i) * scale * load(weight, i))


@njit(cache=True, nogil=True)
def silu_and_mul(
    element: Element, output_address: int, input_address: int, size: int, width: int
) -> None:
    """Gate the second half of each input row by the first. `size` and `width` are the output's."""
    output, inputs = pointer(output_address, element), pointer(input_address, element)
    for row in range(0, size, width):
        for i in range(0, width, LANES):
            gate, up = load(inputs, 2 * row + i), load(inputs, 2 * row + width + i)
            store(output, row + i, gate * up / (splat(1) + exp(splat(0) - gate)))


@njit(cache=True, nogil=True)
def rotate(
    element: Element,
    address: int,
    tokens: int,
    width: int,
    stride: int,
    position_address: int,
    table_address: int,
    table_rows: int,
    head_size: int,
    rotary_size: int,
) -> None:
    """Rotate each head in place, NeoX style, by the table's row of cosines and then sines."""
    heads, table = pointer(address, element), pointer(table_address, element)
    positions = pointer(position_address, np.int64(0))
    half = rotary_size // 2
    for token in range(tokens):
        if not 0 <= positions[token] < table_rows:
            raise IndexError("A position lies beyond the model's rotary table.")
        angles = positions[token] * rotary_size
        for head in range(token * stride, token * stride + width, head_size):
            for i in range(0, half, LANES):
                cos, sin = load(table, angles + i), load(table, angles + half + i)
                x, y = load(heads, head + i), load(heads, head + half + i)
                store(heads, head + i, x * cos - y * sin)
                store(heads, head + half + i, y * cos + x * sin)
