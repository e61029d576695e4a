"""Chooses among a convolution's algorithms, by cycles estimated from its shapes."""

from __future__ import annotations

import math

from gpugraph.backends.base import Array, Window
from gpugraph.backends.cpu._native import MAX_DEPTH

#: Cycles to transform a vector of channels of one Winograd tile, by the tile's size.
_TRANSFORM_CYCLES = {0: 0, 2: 50, 4: 150}
_MEMORY_FLOATS_PER_CYCLE = 1.5
_VECTORS_PER_CYCLE = 2


def _has_tiles(window: Window, groups: int, inputs: int, lanes: int) -> bool:
    plain = window.size == (3, 3) and window.stride == window.dilation == (1, 1)
    return plain and groups == 1 and lanes <= inputs <= MAX_DEPTH


def _tiling(image: Array, tile: int) -> tuple[int, int]:
    """How many tiles there are, and the products in each. A tile of 0 is the direct sum."""
    batch, _, height, width = image.shape
    side = tile or 1
    return batch * math.ceil(height / side) * math.ceil(width / side), (
        tile + 2
    ) ** 2 if tile else 9


def winograd_tile(
    weights: Array, window: Window, out: Array, lanes: int, kept: bool, pairs: bool
) -> int:
    """The tile size with the least estimated time, or 0 for the direct sum.

    `kept` says whether the packed weights serve many calls, and `pairs` whether the direct sum
    takes bfloat16 factors.
    """
    groups, outputs, _, _, inputs = weights.shape
    if not _has_tiles(window, groups, inputs, lanes):
        return 0
    outputs += -outputs % lanes

    def cycles(tile: int) -> float:
        rows, products = _tiling(out, tile)
        size = products * inputs * outputs / (2 if pairs and not tile else 1)
        fetching = size / _MEMORY_FLOATS_PER_CYCLE
        transforms = rows * (inputs + outputs) / lanes * _TRANSFORM_CYCLES[tile]
        packing = 0 if kept else fetching
        return float(max(rows * size / lanes / _VECTORS_PER_CYCLE, fetching) + transforms + packing)

    return min((0, 2, 4), key=cycles)


def weight_grad_tile(x: Array, dy: Array, window: Window, groups: int, lanes: int) -> int:
    """Likewise for the weights' gradient, whose transformed operands and sums go to memory."""
    inputs, outputs = x.shape[1], dy.shape[1]
    whole_vectors = inputs % lanes == outputs % lanes == 0
    if not (whole_vectors and _has_tiles(window, groups, inputs, lanes)) or outputs > MAX_DEPTH:
        return 0

    def cycles(tile: int) -> float:
        rows, products = _tiling(dy, tile)
        size = products * inputs * outputs
        transforms = rows * (inputs + outputs) / lanes * _TRANSFORM_CYCLES[tile]
        stored = rows * products * (inputs + outputs) + size if tile else 0
        arithmetic = rows * size / lanes / _VECTORS_PER_CYCLE
        return float(arithmetic + transforms + stored / _MEMORY_FLOATS_PER_CYCLE)

    return min((0, 2, 4), key=cycles)
