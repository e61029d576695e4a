"""Chooses among a convolution's algorithms, by cycles estimated from its shapes."""

from __future__ import annotations

import math

from gpugraph.backends.base import Array, Window
from gpugraph.backends.cpu import _native
from gpugraph.backends.layout import Shape

#: Cycles to transform a vector of channels, for each element of a tile, by the tile's size.
_TRANSFORM_CYCLES = {0: 0, 2: 50 / 16, 4: 150 / 36}
_MEMORY_FLOATS_PER_CYCLE = 1.5
_VECTORS_PER_CYCLE = 2
_VECTORS_TO_SUM_LANES = 6


def _tiles(window: Window, groups: int, inputs: int, lanes: int) -> Shape:
    plain = window.stride == (1, 1) and groups == 1 and lanes <= inputs <= _native.MAX_DEPTH
    return tuple(n for n in (2, 4) if _native.has_tiles(n, *window.size)) if plain else ()


def tile_elements(size: Shape, tile: int) -> int:
    """The products in a tile of a window of this size. A tile of 0 is the direct sum."""
    return _native.tile_elements(tile or 1, *size)


def _tiling(image: Array, window: Window, tile: int) -> tuple[int, int, float]:
    """How many tiles there are, the products in each, and the cycles of all their transforms."""
    count, products = len(image), tile_elements(window.size, tile)
    for length, taps, dilation in zip(image.shape[2:], window.size, window.dilation, strict=True):
        count *= _native.tile_count(length, tile if tile and taps > 1 else 1, dilation)
    return count, products, count * products * _TRANSFORM_CYCLES[tile]


def winograd_tile(
    weights: Array, window: Window, out: Array, lanes: int, kept: bool, pairs: bool
) -> int:
    """The tile size with the least estimated time, or 0 for the direct sum.

    `kept` says whether the packed weights serve many calls, and `pairs` whether the direct sum
    takes bfloat16 factors.
    """
    groups, outputs, _, _, inputs = weights.shape
    if not (tiles := _tiles(window, groups, inputs, lanes)):
        return 0
    outputs += -outputs % lanes

    def cycles(tile: int) -> float:
        rows, products, transforming = _tiling(out, window, tile)
        size = products * inputs * outputs / (2 if pairs and not tile else 1)
        fetching = size / _MEMORY_FLOATS_PER_CYCLE
        transforms = transforming * (inputs + outputs) / lanes
        packing = 0 if kept else fetching
        return float(max(rows * size / lanes / _VECTORS_PER_CYCLE, fetching) + transforms + packing)

    return min((0, *tiles), key=cycles)


def takes_dots(weights: Array, lanes: int) -> bool:
    """Whether the outputs would fill so little of a vector that it should lie along the inputs."""
    groups, outputs, height, width, inputs = weights.shape
    taps = height * width
    dots = outputs * (taps * math.ceil(inputs / lanes) + _VECTORS_TO_SUM_LANES)
    return bool(groups == 1 and 2 * outputs <= lanes and 2 * dots <= taps * inputs)


def weight_grad_tile(x: Array, dy: Array, window: Window, groups: int, lanes: int) -> int:
    """Likewise for the weights' gradient, whose transformed operands and sums go to memory."""
    inputs, outputs = x.shape[1], dy.shape[1]
    whole_vectors = inputs % lanes == outputs % lanes == 0
    plain = window.size == (3, 3) and window.dilation == (1, 1) and outputs <= _native.MAX_DEPTH
    if not (whole_vectors and plain and _tiles(window, groups, inputs, lanes)):
        return 0

    def cycles(tile: int) -> float:
        rows, products, transforming = _tiling(dy, window, tile)
        size = products * inputs * outputs
        transforms = transforming * (inputs + outputs) / lanes
        stored = rows * products * (inputs + outputs) + size if tile else 0
        arithmetic = rows * size / lanes / _VECTORS_PER_CYCLE
        return float(arithmetic + transforms + stored / _MEMORY_FLOATS_PER_CYCLE)

    return min((0, 2, 4), key=cycles)
