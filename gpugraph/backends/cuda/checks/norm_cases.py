"""The self-check of the norms and softmax. See selfcheck.py.

One that fails is not offered, and its operator's formula runs. So a trial has no reference kernel.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph.backends.base import Epilogue
from gpugraph.backends.cuda.checks.selfcheck import Outcome, Variant, sample, variant
from gpugraph.backends.layout import DType
from gpugraph.backends.norms import Norm, RowNorm
from gpugraph.backends.precision import BFLOAT16, decoded, encoded

Values = NDArray[Any]
#: Its backend is a CudaNorms, whose module imports this one.
Trial = Callable[[Any, DType, Any], list[Outcome]]

BY_KERNEL: dict[str, Variant] = {}

_FLOAT32 = np.dtype(np.float32)
_DTYPES = _FLOAT32, np.dtype(np.float16), BFLOAT16
_ROWS = {"short rows": (5, 1048), "long rows": (2, 8216)}
_IMAGES = {"channels last": (301, 40), "planes": (7, 2, 1208)}


def _variant(name: str, cases: dict[str, Any]) -> Callable[[Trial], Variant]:
    def declare(trial: Trial) -> Variant:
        @variant(name, list(itertools.product(_DTYPES, cases)))
        def allowed(gpu: Any, dtype: DType, case: str) -> list[Outcome]:
            return trial(gpu, dtype, cases[case]) if allowed.passes(gpu, dtype, case) else []

        return allowed

    return declare


def _trial(name: str, cases: dict[str, Any]) -> Callable[[Trial], Trial]:
    def declare(trial: Trial) -> Trial:
        BY_KERNEL[trial.__name__] = _variant(name, cases)(trial)
        return trial

    return declare


def _inputs(gpu: Any, shape: tuple[int, ...], dtype: DType, count: int) -> tuple[Any, Any]:
    """Some arrays on the device, and the same in float64."""
    values = [sample(shape, dtype, seed) for seed in range(count)]
    return list(map(gpu.from_host, values)), [decoded(x).astype(np.float64) for x in values]


def _normalised(x: Values, g: Values, axes: tuple[int, ...]) -> tuple[Values, Values]:
    """`x` with mean 0 and variance near 1, and the gradient of that for `g`."""
    inverse = 1 / np.sqrt(x.var(axes, keepdims=True) + 0.5)
    unit = (x - x.mean(axes, keepdims=True)) * inverse
    level, slope = g.mean(axes, keepdims=True), (g * unit).mean(axes, keepdims=True)
    return unit, (g - level - unit * slope) * inverse


def _log_softmax(x: Values) -> Values:
    result: Values = x - np.log(np.exp(x).sum(1, keepdims=True))
    return result


@_trial("fused batch norm", _IMAGES)
def batch_norm(gpu: Any, dtype: DType, shape: tuple[int, ...]) -> list[Outcome]:
    (given, dy), (x, g) = _inputs(gpu, shape, dtype, 2)
    vectors, (scale, bias, mean, variance) = _inputs(gpu, shape[1:2], _FLOAT32, 4)
    axes, spread = (0, 2)[: len(shape) - 1], (-1, 1)[: len(shape) - 1]
    scale, bias = scale.reshape(spread), bias.reshape(spread)
    norm = Norm._make((1, *vectors, 0.5, "relu", 0.0))
    y, found = gpu.batch_norm_training(given, norm, 0.75)
    norm = norm._replace(mean=found.mean, variance=found.variance)
    results = y, *found[2:], *gpu.batch_norm_grad(given, dy, norm, True, True)
    # The kernel's own result says where the ReLU is open, since rounding decides that near zero.
    g = g * (decoded(gpu.to_host(y)) > 0)
    unit, dx = _normalised(x, g * scale, axes)
    moved = 0.75 * mean + 0.25 * x.mean(axes), 0.75 * variance + 0.25 * x.var(axes)
    expected = np.maximum(unit * scale + bias, 0), *moved, dx, (g * unit).sum(axes), g.sum(axes)
    return list(map(Outcome, results, expected))


@_variant("batch norm with a shortcut", _IMAGES)
def shortcut(gpu: Any, dtype: DType, shape: tuple[int, ...]) -> list[Outcome]:
    (given, residual, dy, other), (x, added, *terms) = _inputs(gpu, shape, dtype, 4)
    vectors, (scale, bias, _, _) = _inputs(gpu, shape[1:2], _FLOAT32, 4)
    axes, spread = (0, 2)[: len(shape) - 1], (-1, 1)[: len(shape) - 1]
    scale, bias = scale.reshape(spread), bias.reshape(spread)
    norm = Norm._make((1, *vectors, 0.5, "relu", 0.0))
    y, found = gpu.batch_norm_training(given, norm, 0.75, residual)
    norm = norm._replace(mean=found.mean, variance=found.variance, activation=None)
    results = y, *gpu.batch_norm_grad(given, dy, norm, True, True, y, other)
    g = decoded(encoded(np.add(*terms), dtype)).astype(np.float64) * (decoded(gpu.to_host(y)) > 0)
    unit, dx = _normalised(x, g * scale, axes)
    expected = np.maximum(unit * scale + bias + added, 0), dx, (g * unit).sum(axes), g.sum(axes), g
    return list(map(Outcome, results, expected))


@_variant("batch statistics from tallies", {"channels last": (301, 7, 20)})
def tallies(gpu: Any, dtype: DType, shape: tuple[int, int, int]) -> list[Outcome]:
    (given,), (x,) = _inputs(gpu, shape, dtype, 1)
    d, channels = x - x[:, -1:], shape[2]
    parts = x[:, -1], d.sum(1), (d * d).sum(1), np.full_like(x[:, 0], shape[1])
    noted = gpu.from_host(np.stack(parts, -1).astype(_FLOAT32))
    sums = gpu.sum_channels(given, noted, gpu.empty((3, channels, 2), np.dtype(np.float64)))
    d = (x - x[0, 0]).reshape(-1, channels)
    expected = np.stack([d.sum(0), (d * d).sum(0)], -1)
    return [Outcome(gpu.from_host(gpu.to_host(sums).sum(0)), expected, 1e-6)]


@_trial("fused layer norm", _ROWS)
def layer_norm(gpu: Any, dtype: DType, shape: tuple[int, ...]) -> list[Outcome]:
    (given, dy), (x, g) = _inputs(gpu, shape, dtype, 2)
    vectors, (scale, bias) = _inputs(gpu, shape[1:], dtype, 2)
    y = gpu.layer_norm(given, *vectors, 1, 0.5)
    results = y, *gpu.layer_norm_grad(given, dy, vectors[0], 1, 0.5, dtype)
    unit, dx = _normalised(x, g * scale, (1,))
    return list(map(Outcome, results, (unit * scale + bias, dx, (g * unit).sum(0), g.sum(0))))


@_variant("layer norm of a product's parts", {"short rows": ((1, 5, 1048), (6, 5, 520))})
def sum_norm(gpu: Any, rounded: DType, shapes: tuple[tuple[int, ...], ...]) -> list[Outcome]:
    outcomes = []
    for shape in shapes:
        (parts,), (x,) = _inputs(gpu, shape, _FLOAT32, 1)
        (_, residual), (_, added) = _inputs(gpu, shape[1:], _FLOAT32, 2)
        (bias, *vectors), (offset, scale, shift) = _inputs(gpu, shape[2:], _FLOAT32, 3)
        results = [gpu.empty(shape[1:], dtype) for dtype in (_FLOAT32, rounded)]
        norm = RowNorm._make((shape[2], *vectors, 0.5))
        gpu.norm_of_sum(parts, Epilogue(bias, residual), norm, *results)
        unit, _ = _normalised(x.sum(0) + offset + added, added, (1,))
        outcomes += [Outcome(y, unit * scale + shift) for y in results]
    return outcomes


@_trial("fused softmax", _ROWS)
def softmax(gpu: Any, dtype: DType, shape: tuple[int, ...]) -> list[Outcome]:
    (given, dy), (x, g) = _inputs(gpu, shape, dtype, 2)
    y, p = gpu.softmax(given, -64.0, False), np.exp(_log_softmax(x))
    dx = p * (g - (g * p).sum(1, keepdims=True))
    return [Outcome(y, p), Outcome(gpu.softmax_grad(y, dy, False), dx)]


@_trial("fused cross-entropy", _ROWS)
def cross_entropy(gpu: Any, dtype: DType, shape: tuple[int, ...]) -> list[Outcome]:
    (given,), (x,) = _inputs(gpu, shape, dtype, 1)
    (dy,), (g,) = _inputs(gpu, (shape[0], 1), dtype, 1)
    classes = shape[1] - 1 - 7 * np.arange(shape[0])[:, None]
    label, hot, logs = gpu.from_host(classes), np.arange(shape[1]) == classes, _log_softmax(x)
    loss, statistics = gpu.cross_entropy(given, label, -1, "a label")
    dx = gpu.cross_entropy_grad(given, label, -1, statistics, dy)
    return [Outcome(loss, -logs[hot][:, None]), Outcome(dx, g * (np.exp(logs) - hot))]
