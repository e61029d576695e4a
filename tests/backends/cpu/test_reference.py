"""The NumPy kernels against plain loops."""

import math

import numpy as np
import pytest

from gpugraph.backends import layout
from gpugraph.backends.base import Epilogue, Fold, Window
from gpugraph.backends.cpu.functions import FUNCTIONS
from gpugraph.backends.formula import Formula
from gpugraph.errors import OutOfRangeError
from tests.backends.cpu.support import REFERENCE, assert_close, pick, random_window, scrambled


def meetings(window, image):
    """Each output position, tap and input position that meet inside the image."""
    for position in np.ndindex(window.positions(image)):
        for tap in np.ndindex(window.size):
            moves = zip(position, tap, window.stride, window.before, window.dilation, strict=True)
            source = tuple(p * stride - before + t * gap for p, t, stride, before, gap in moves)
            if all(0 <= at < n for at, n in zip(source, image, strict=True)):
                yield position, tap, source


@pytest.mark.parametrize("seed", range(20))
def test_convolution_and_its_gradients(seed):
    rng = np.random.default_rng(seed)
    window, image = random_window(rng)
    groups, inputs, outputs = pick(rng, (1, 3)), pick(rng, (1, 2)), pick(rng, (1, 2))
    x = scrambled(rng, rng.standard_normal((2, groups * inputs, *image)))
    weight = scrambled(rng, rng.standard_normal((groups * outputs, inputs, *window.size)))
    dy = scrambled(rng, rng.standard_normal((2, groups * outputs, *window.positions(image))))
    y, dx, dw = np.zeros(dy.shape), np.zeros(x.shape), np.zeros(weight.shape)
    for (row, column), (i, j), (top, left) in meetings(window, image):
        for o, c in np.ndindex(weight.shape[:2]):
            channel = o // outputs * inputs + c
            y[:, o, row, column] += x[:, channel, top, left] * weight[o, c, i, j]
            dx[:, channel, top, left] += dy[:, o, row, column] * weight[o, c, i, j]
            dw[o, c, i, j] += x[:, channel, top, left] @ dy[:, o, row, column]

    bias = rng.standard_normal(len(weight))
    result = REFERENCE.conv2d(x, weight, window, groups, Epilogue(bias, dy, "clip", (-1.0, 2.0)))
    assert layout.is_dense(result, layout.CHANNELS_LAST)
    assert_close(result, np.clip(y + bias[:, None, None] + dy, -1, 2), 1e-12)
    assert_close(REFERENCE.conv2d_data_grad(dy, weight, window, groups, image), dx, 1e-12)
    assert_close(REFERENCE.conv2d_weight_grad(x, dy, window, groups), dw, 1e-12)


@pytest.mark.parametrize("seed", range(12))
def test_pooling_and_its_gradients(seed):
    rng = np.random.default_rng(seed)
    window, image = random_window(rng, dilated=False)
    x = rng.integers(-4, 0, (1, 1, *image)).astype(float)  # with ties, and below the padding's 0
    values = rng.standard_normal(x.shape)
    dy = rng.standard_normal((1, 1, *window.positions(image)))
    sources = {position: [] for position in np.ndindex(dy.shape)}
    for position, _, source in meetings(window, image):
        sources[(0, 0, *position)].append((0, 0, *source))

    best, picked, dx = np.full(dy.shape, -np.inf), np.zeros(dy.shape), np.zeros(x.shape)
    for position, inside in sources.items():
        if inside:
            first = max(inside, key=x.__getitem__)
            best[position], picked[position] = x[first], values[first]
            dx[first] += dy[position]
    assert_close(REFERENCE.max_pool(x, window), best, 0)
    assert_close(REFERENCE.max_pool_pick(x, values, window), picked, 0)
    assert_close(REFERENCE.max_pool_grad(x, dy, window), dx, 1e-12)

    for exclusive in (False, True):
        mean, dx = np.full(dy.shape, np.nan), np.zeros(x.shape)
        for position, inside in sources.items():
            if count := len(inside) if exclusive else math.prod(window.size):
                mean[position] = sum(x[source] for source in inside) / count
            for source in inside:
                dx[source] += dy[position] / count
        assert_close(REFERENCE.avg_pool(x, window, exclusive), mean, 1e-12)
        assert_close(REFERENCE.avg_pool_grad(dy, window, exclusive, image), dx, 1e-12)


def test_matmul(rng):
    a, b, bias = rng.random((2, 3, 4)), rng.random((2, 4, 5)), rng.random(5)
    expected = np.zeros((2, 3, 5))
    for n, i, j in np.ndindex(expected.shape):
        expected[n, i, j] = math.tanh(bias[j] + sum(a[n, i, k] * b[n, k, j] for k in range(4)))
    assert_close(REFERENCE.matmul(a, b, Epilogue(bias, None, "tanh")), expected, 1e-12)


def test_gather_and_scatter_add(rng):
    x, index = rng.random((2, 4, 3)), rng.integers(4, size=(2, 6))
    gathered, total = np.zeros((2, 6, 3)), np.zeros(x.shape)
    for a, k in np.ndindex(index.shape):
        gathered[a, k] = x[a, index[a, k]]
        total[a, index[a, k]] += gathered[a, k]
    assert_close(REFERENCE.gather(x, index, "ids"), gathered, 0)
    assert_close(REFERENCE.scatter_add(gathered, index, 4, "ids"), total, 1e-12)
    with pytest.raises(OutOfRangeError, match=r"ids must lie in \[0, 4\), but holds -1"):
        REFERENCE.gather(x, np.full((2, 1), -1), "ids")


def test_folding_a_batch_norm(rng):
    weight = rng.random((2, 3, 4, 5))
    bias, scale, offset, mean, variance = rng.random((5, 8))
    fold = Fold(weight, weight.shape, bias, scale, offset, mean, variance, 0.01)
    [(new_weight, new_bias)] = REFERENCE.fold_batch_norms([fold])
    for channel, (group, c) in enumerate(np.ndindex(2, 4)):
        factor = scale[channel] / math.sqrt(variance[channel] + 0.01)
        assert_close(new_weight[group, :, c], weight[group, :, c] * factor, 1e-12)
        shifted = (bias[channel] - mean[channel]) * factor + offset[channel]
        assert new_bias[channel] == pytest.approx(shifted)


def test_sorting_keeps_ties_in_order_and_counts_nan_as_largest():
    x = np.array([[2, np.nan, 1, 2]])
    assert REFERENCE.argsort(x, False).tolist() == [[2, 0, 3, 1]]
    assert REFERENCE.argsort(x, True).tolist() == [[1, 0, 3, 2]]


def test_a_view_shares_memory_under_any_dtype_and_offset():
    arena = np.zeros(64, np.uint8)
    floats = REFERENCE.view(arena, layout.Layout((2, 2), (4, 8), np.dtype(np.float32), 16))
    floats[...] = [[1, 3], [2, 4]]
    assert arena.view(np.float32)[3:9].tolist() == [0, 1, 2, 3, 4, 0]
    backwards = REFERENCE.view(floats[1:, 1:], layout.Layout((3,), (-4,), floats.dtype, -4))
    assert backwards.tolist() == [3, 2, 1]
    arena.flags.writeable = False
    assert not REFERENCE.view(arena, layout.dense((), floats.dtype)).flags.writeable


def test_arrays_without_axes_stay_arrays():
    x = np.array(0.5, np.float32)
    results = [REFERENCE.slice(x, ()), REFERENCE.reduce(x, "mean", ())]
    for function in ("erf", "sigmoid", "round", "rsqrt"):
        results.append(REFERENCE.fused([x], Formula.single(function, 1)))
    for result in results:
        assert (type(result), result.shape, result.dtype) == (np.ndarray, (), np.float32)


def test_integer_functions_follow_c():
    x, y = np.array([7, -7, 2, -1]), np.array([2, 2, -1, -3])
    assert FUNCTIONS["divide"](x, y).tolist() == [3, -3, -2, 0]
    assert FUNCTIONS["power"](x, y).tolist() == [49, 49, 0, -1]


@pytest.mark.parametrize(("batch", "inputs", "outputs"), [(0, 2, 3), (2, 0, 3), (2, 2, 0)])
def test_empty_convolutions(batch, inputs, outputs):
    x, weight = np.ones((batch, inputs, 4, 4)), np.ones((outputs, inputs, 3, 3))
    window, dy = Window((3, 3)), np.ones((batch, outputs, 2, 2))
    assert_close(REFERENCE.conv2d(x, weight, window, 1), 0 * dy, 0)
    assert_close(REFERENCE.conv2d_data_grad(dy, weight, window, 1, (4, 4)), 0 * x, 0)
    assert_close(REFERENCE.conv2d_weight_grad(x, dy, window, 1), 0 * weight, 0)
