"""The self-check of the kernels that are bound by memory. See selfcheck.py.

Their fast variants differ in how they move data, so one dtype stands for all of its size.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.base import Array, Fold, Window
from gpugraph.backends.cuda.checks.selfcheck import Outcome, Variant, sample, variant
from gpugraph.backends.cuda.launch.launcher import Launcher
from gpugraph.backends.cuda.launch.signature import c_type
from gpugraph.backends.formula import Formula
from gpugraph.backends.layout import DType
from gpugraph.backends.updates import Update

Values = NDArray[Any]

_OF_SIZE = {np.dtype(name).itemsize: np.dtype(name) for name in ("f4", "f2", "f8", "u1")}
_ALL = list(_OF_SIZE.values())
_USUAL = _ALL[:2]
_IMAGES = (2, 24, 7, 11)


def passes(fast: Variant, gpu: Launcher, dtype: DType, *key: str) -> bool:
    c_type(dtype)  # refuses the dtypes that no kernel takes
    return fast.passes(gpu, _OF_SIZE[dtype.itemsize], *key)


@variant("16-byte elementwise", [(dtype,) for dtype in _ALL])
def elementwise(gpu: Launcher, dtype: DType) -> list[Outcome]:
    cases = [
        (sample(first, dtype), sample(second, dtype, 1))
        for first, second in (((4999,), (4999,)), ((37, 48), (48,)))
    ]
    add = Formula.single("add", 2)
    return [Outcome(gpu.fused(list(map(gpu.from_host, xy)), add), np.add(*xy), 0) for xy in cases]


@variant("tiled transpose", [(dtype,) for dtype in _ALL])
def transpose(gpu: Launcher, dtype: DType) -> list[Outcome]:
    x = sample((3, 37, 45), dtype)
    return [Outcome(gpu.copy(gpu.transpose(gpu.from_host(x), (0, 2, 1))), x.swapaxes(1, 2), 0)]


@variant("one-launch concat", [(dtype,) for dtype in _USUAL])
def concat(gpu: Launcher, dtype: DType) -> list[Outcome]:
    parts = [sample((5, 1 + seed % 2, 37), dtype, seed) for seed in range(9)]
    return [Outcome(gpu.concat([*map(gpu.from_host, parts)], 1), np.concatenate(parts, 1), 0)]


@variant("packed two-pass reduction", list(itertools.product(_ALL, ("rows", "columns"))))
def reduction(gpu: Launcher, dtype: DType, direction: str) -> list[Outcome]:
    shape, axis = ((3, 40004), 1) if direction == "rows" else ((5003, 12), 0)
    x = sample(shape, dtype)
    total = x.sum(axis, np.float64 if dtype.kind == "f" else dtype, keepdims=True)
    return [Outcome(gpu.reduce(gpu.from_host(x), "sum", (axis,)), total)]


def _upload(gpu: Launcher, images: Values) -> Array:
    """Channels last."""
    return gpu.transpose(gpu.from_host(images.transpose(0, 2, 3, 1)), (0, 3, 1, 2))


def _outcome(gpu: Launcher, images: Array, expected: Values) -> Outcome:
    """Read in the order of memory, which takes no kernel."""
    return Outcome(gpu.transpose(images, (0, 2, 3, 1)), expected.transpose(0, 2, 3, 1))


def _taps(window: Window) -> Iterator[tuple[Any, ...]]:
    """For each tap of a window padded by 1, the pixels that it meets in the padded images."""
    rows, columns = window.positions(_IMAGES[2:])
    down, across = window.stride
    for y, x in itertools.product(*map(range, window.size)):
        yield ..., slice(y, y + down * rows, down), slice(x, x + across * columns, across)


def _windows(x: Values, window: Window, padding: float = 0) -> Values:
    """[tap, image, channel, row, column], in float64."""
    padded = np.pad(x.astype(np.float64), [(0, 0)] * 2 + [(1, 1)] * 2, constant_values=padding)
    return np.stack([padded[tap] for tap in _taps(window)])


def _spread(shares: Values, window: Window) -> Values:
    """The transpose of `_windows`."""
    padded = np.zeros((*_IMAGES[:2], _IMAGES[2] + 2, _IMAGES[3] + 2))
    for tap, share in zip(_taps(window), shares, strict=True):
        padded[tap] += share
    return padded[..., 1:-1, 1:-1]


_HALVING = Window((3, 3), (2, 2), (1, 1), (1, 1))
_POOL_MODES = ("MAX", "PICK", "WINNERS", "MAX_GRAD", "AVERAGE", "AVERAGE_GRAD")


@variant("packed pooling", list(itertools.product(_USUAL, _POOL_MODES)))
def pooling(gpu: Launcher, dtype: DType, mode: str) -> list[Outcome]:
    x, window = sample(_IMAGES, dtype), _HALVING
    under = _windows(x, window, -np.inf if "AVERAGE" not in mode else 0)
    dy = sample(under.shape[1:], dtype, 1)
    images = _upload(gpu, x)
    if mode == "MAX":
        result, expected = gpu.max_pool(images, window), under.max(0)
    elif mode == "PICK":
        result, expected = gpu.max_pool_pick(images, _upload(gpu, -x), window), -under.max(0)
    elif mode == "AVERAGE":
        result, expected = gpu.avg_pool(images, window, False), under.mean(0)
    elif mode == "AVERAGE_GRAD":
        result = gpu.avg_pool_grad(_upload(gpu, dy), window, False, _IMAGES[2:])
        expected = _spread(np.ones_like(under) * dy / 9, window)
    else:
        result = gpu.max_pool_grad(images, _upload(gpu, dy), window)
        expected = _spread(np.equal.outer(np.arange(9), under.argmax(0)) * dy, window)
    return [_outcome(gpu, result, expected)]


_PASSES = ("forward", "data_grad", "weight_grad")


@variant("packed depthwise convolution", list(itertools.product(_USUAL, _PASSES)))
def depthwise(gpu: Launcher, dtype: DType, kind: str) -> list[Outcome]:
    window = _HALVING if kind == "data_grad" else _HALVING._replace(stride=(1, 1))
    x, channels = sample(_IMAGES, dtype), _IMAGES[1]
    under = _windows(x, window)
    taps, dy = sample((1, 3, 3, channels), dtype, 1), sample(under.shape[1:], dtype, 2)
    weight = gpu.transpose(gpu.from_host(taps), (3, 0, 1, 2))
    factors = taps.astype(np.float64).reshape(9, 1, channels, 1, 1)
    if kind == "forward":
        result = gpu.conv2d(_upload(gpu, x), weight, window, channels)
        return [_outcome(gpu, result, (under * factors).sum(0))]
    if kind == "data_grad":
        result = gpu.conv2d_data_grad(_upload(gpu, dy), weight, window, channels, _IMAGES[2:])
        return [_outcome(gpu, result, _spread(dy * factors, window))]
    result = gpu.conv2d_weight_grad(_upload(gpu, x), _upload(gpu, dy), window, channels)
    expected = (under * dy).sum((1, 3, 4)).reshape(taps.shape)
    return [Outcome(gpu.transpose(result, (1, 2, 3, 0)), expected)]


@variant("packed batch-norm fold", [(dtype,) for dtype in _USUAL])
def fold(gpu: Launcher, dtype: DType) -> list[Outcome]:
    weight, vectors = sample((37, 116), dtype), np.abs(sample((5, 37), dtype, 1)) + 1
    bias, scale, offset, mean, variance = map(gpu.from_host, vectors)
    ((new_weight, new_bias),) = gpu.fold_batch_norms(
        [Fold(gpu.from_host(weight), (1, 1, 37, 116), bias, scale, offset, mean, variance, 0.5)]
    )
    bias, scale, offset, mean, variance = vectors.astype(np.float64)
    factor = scale / np.sqrt(variance + 0.5)
    return [
        Outcome(new_weight, weight * factor[:, None]),
        Outcome(new_bias, (bias - mean) * factor + offset),
    ]


@variant("packed table rows", [(dtype,) for dtype in _USUAL])
def table_rows(gpu: Launcher, dtype: DType) -> list[Outcome]:
    ids, rows, table = np.arange(150) * 7 % 43 - 1, sample((150, 12), dtype), np.zeros((40, 12))
    inside = (ids >= 0) & (ids < len(table))
    np.add.at(table, ids[inside], rows[inside])
    merged = gpu.merge_rows(gpu.from_host(ids.astype(np.int64)), gpu.from_host(rows), len(table))
    found = gpu.from_host(np.ones(table.shape, dtype))
    return [Outcome(gpu.put_rows(found, *merged, out=found), table)]


_STEP = Update(lambda x, y: (x - y, x * y), 2)


@variant("packed optimizer step", [(dtype,) for dtype in _USUAL])
def update(gpu: Launcher, dtype: DType) -> list[Outcome]:
    pairs = [(sample((n,), dtype), sample((n,), dtype, 1)) for n in (7, 9001)]
    results = gpu.update_all([list(map(gpu.from_host, pair)) for pair in pairs], _STEP)
    expected = [values for x, y in pairs for values in (x - y, x * y)]
    return list(map(Outcome, itertools.chain(*results), expected))
