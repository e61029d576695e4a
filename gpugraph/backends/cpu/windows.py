"""Convolution and pooling in NumPy. Arguments and results are NHWC here."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.base import Pair, Window

Values = NDArray[Any]


def _padded(x: Values, window: Window, value: float = 0) -> Values:
    if window.before == window.after == (0, 0):
        return x
    rows, columns = zip(window.before, window.after, strict=True)
    return np.pad(x, ((0, 0), rows, columns, (0, 0)), constant_values=value)


def _taps(padded: Values, window: Window) -> Iterator[Values]:
    """For each element of the window, a view of what it meets at every position."""
    (down, across), (gap_down, gap_across) = window.stride, window.dilation
    height, width = window._replace(before=(0, 0), after=(0, 0)).positions(padded.shape[1:3])
    for i, j in np.ndindex(window.size):
        yield padded[:, i * gap_down :: down, j * gap_across :: across][:, :height, :width]


def _spread(parts: Iterator[Values], like: Values, window: Window, image: Pair) -> Values:
    """The transpose of `_taps`: add each part where its tap reads."""
    padded = _padded(np.zeros((len(like), *image, like.shape[3]), like.dtype), window)
    for tap, part in zip(_taps(padded, window), parts, strict=True):
        tap += part
    top, left = window.before
    return padded[:, top : top + image[0], left : left + image[1]]


def _by_group(x: Values, groups: int) -> Values:
    """[groups, pixels, channels per group]"""
    n, height, width, channels = x.shape
    return x.reshape(n * height * width, groups, channels // groups).transpose(1, 0, 2)


def _columns(x: Values, window: Window, groups: int) -> Values:
    """[groups, output pixels, taps * channels per group]"""
    taps = [_by_group(tap, groups) for tap in _taps(_padded(x, window), window)]
    return taps[0] if len(taps) == 1 else np.concatenate(taps, axis=2)


def conv2d(x: Values, weight: Values, window: Window, groups: int) -> Values:
    shape = (len(x), *window.positions(x.shape[1:3]), len(weight))
    if groups == len(weight) == x.shape[3]:
        total = np.zeros(shape, x.dtype)
        filters = np.ascontiguousarray(weight.reshape(groups, prod(window.size)).T)
        for tap, row in zip(_taps(_padded(x, window), window), filters, strict=True):
            total += tap * row
        return total
    filters = weight.reshape(groups, len(weight) // groups, prod(weight.shape[1:]))
    product: Values = _columns(x, window, groups) @ filters.transpose(0, 2, 1)
    return product.transpose(1, 0, 2).reshape(shape)


def conv2d_data_grad(
    dy: Values, weight: Values, window: Window, groups: int, image: Pair
) -> Values:
    per_group = weight.shape[3]
    shape = (*dy.shape[:3], groups * per_group)
    filters = weight.reshape(groups, len(weight) // groups, prod(window.size), per_group)
    rows = _by_group(dy, groups)
    product = np.multiply if rows.shape[2] == 1 else np.matmul
    parts = (
        product(rows, np.ascontiguousarray(filters[:, :, tap])).transpose(1, 0, 2).reshape(shape)
        for tap in range(filters.shape[2])
    )
    return _spread(parts, np.broadcast_to(dy.dtype.type(0), shape), window, image)


def conv2d_weight_grad(x: Values, dy: Values, window: Window, groups: int) -> Values:
    product: Values = _by_group(dy, groups).transpose(0, 2, 1) @ _columns(x, window, groups)
    return product.reshape(dy.shape[3], *window.size, x.shape[3] // groups)


def max_pool(x: Values, window: Window) -> Values:
    first, *others = _taps(_padded(x, window, -np.inf), window)
    best = first.copy()
    for tap in others:
        np.maximum(best, tap, out=best)
    return best


def _winners(x: Values, window: Window) -> Iterator[Values]:
    """For each tap, where it is the first maximum inside the image."""
    best = max_pool(x, window)
    undecided = np.ones(best.shape, bool)
    inside = _taps(_padded(np.ones((1, *x.shape[1:3], 1), bool), window), window)
    for tap, valid in zip(_taps(_padded(x, window), window), inside, strict=True):
        wins = ((tap == best) | np.isnan(tap)) & valid & undecided
        undecided ^= wins
        yield wins


def max_pool_pick(x: Values, values: Values, window: Window) -> Values:
    taps = list(_taps(_padded(values, window), window))
    picked = np.zeros(taps[0].shape, values.dtype)
    for tap, wins in zip(taps, _winners(x, window), strict=True):
        np.copyto(picked, tap, where=wins)
    return picked


def max_pool_grad(x: Values, dy: Values, window: Window) -> Values:
    parts = (np.where(wins, dy, 0) for wins in _winners(x, window))
    return _spread(parts, dy, window, (x.shape[1], x.shape[2]))


def _sum_pool(x: Values, window: Window) -> Values:
    first, *others = _taps(_padded(x, window), window)
    total = first.copy()
    for tap in others:
        total += tap
    return total


def _divisor(like: Values, window: Window, exclusive: bool, image: Pair) -> Values | int:
    if exclusive:
        return _sum_pool(np.ones((1, *image, 1), like.dtype), window)
    return window.size[0] * window.size[1]


def avg_pool(x: Values, window: Window, exclusive: bool) -> Values:
    return _sum_pool(x, window) / _divisor(x, window, exclusive, (x.shape[1], x.shape[2]))


def avg_pool_grad(dy: Values, window: Window, exclusive: bool, image: Pair) -> Values:
    share = dy / _divisor(dy, window, exclusive, image)
    return _spread((share for _ in np.ndindex(window.size)), dy, window, image)
