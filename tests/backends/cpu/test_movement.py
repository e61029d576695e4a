"""Native pooling, sums, copies and allocation at every SIMD level."""

import numpy as np
import pytest

from gpugraph.backends import layout
from gpugraph.backends.base import Window
from gpugraph.backends.layout import CHANNELS_LAST
from gpugraph.errors import OutOfRangeError
from tests.backends.cpu.support import (
    check,
    normal,
    numpy_forbidden,
    operand,
    pick,
    random_window,
    scrambled,
)


def test_random_pooling(native, rng):
    for _ in range(60):
        window, image = random_window(rng, dilated=False)
        x = operand(rng, (2, pick(rng, (1, 3, 16, 37, 70)), *image))
        for value in (np.nan, np.inf, -np.inf):
            x[tuple(rng.integers(x.shape))] = value
        check(native, "max_pool", x, window, order=CHANNELS_LAST, tolerance=0)
        check(native, "avg_pool", x, window, bool(rng.integers(2)), order=CHANNELS_LAST)


def test_random_sums(native, rng):
    for _ in range(200):
        shape = [pick(rng, (1, 2, 5, 12)) for _ in range(rng.integers(5))]
        shape = rng.permutation([*shape, pick(rng, (1, 33, 600 if len(shape) < 4 else 9))])
        axes = tuple(axis for axis in range(len(shape)) if rng.integers(2))
        how = pick(rng, ("sum", "mean"))
        check(native, "reduce", operand(rng, shape), how, axes, tolerance=1e-7)


@pytest.mark.parametrize("axes", [(2, 3), (0, 2, 3), (0, 1, 2, 3)])
@pytest.mark.parametrize("order", [None, CHANNELS_LAST])
def test_long_sums_are_exact_to_float32(native, rng, axes, order):
    x = native.empty((3, 5, 150, 151), np.dtype(np.float32), order)
    x[...] = 1000 + normal(rng, x.shape)
    check(native, "reduce", x, "mean", axes, tolerance=1e-7)
    x[1, 2, 3, 4], x[2, 4, 149, 150] = np.nan, np.inf
    check(native, "reduce", x, "sum", axes, tolerance=1e-7)


def test_empty_inputs(native, rng):
    assert native.reduce(normal(rng, (0, 2)), "sum", (0,)).tolist() == [[0, 0]]
    assert native.max_pool(normal(rng, (0, 2, 4, 4)), Window((2, 2))).shape == (0, 2, 3, 3)
    assert native.copy(normal(rng, (0, 2))).shape == (0, 2)


@pytest.mark.parametrize("dtype", ["bool", "int16", "float32", "float64"])
def test_random_copies(native, rng, dtype):
    for _ in range(40):
        shape = [pick(rng, (1, 2, 3, 6)) for _ in range(rng.integers(3))]
        shape = rng.permutation([*shape, *pick(rng, ((67, 70), (3, 1500), (20_001,)))])
        x = scrambled(rng, rng.integers(-9, 9, shape).astype(dtype))
        if rng.integers(4) == 0:
            x = np.broadcast_to(x[..., :1], shape)
        out = scrambled(rng, np.zeros(shape, dtype))
        with numpy_forbidden("copy"):
            assert native.copy(x, out=out) is out
            fresh = native.copy(x)
        assert fresh.flags.c_contiguous
        assert np.array_equal(fresh, x)
        assert np.array_equal(out, x)


def test_a_copy_leaves_the_gaps_of_its_target(native, rng):
    x, room = normal(rng, (70, 90)), np.zeros((92, 72), np.float32)
    native.copy(x.T, out=room[1:-1, 1:-1])
    np.testing.assert_array_equal(room, np.pad(x.T, 1))


def test_large_arrays_start_on_a_cache_line(native):
    for channels in range(20, 30):
        x = native.empty((1, channels, 9, 9), np.dtype(np.float32), CHANNELS_LAST)
        assert x.ctypes.data % 64 == 0
        assert x.flags.writeable
        assert layout.is_dense(x, CHANNELS_LAST)
    with pytest.raises((MemoryError, ValueError)):
        native.empty((1 << 40, 1 << 40), np.dtype(np.float32))


@pytest.mark.parametrize("dtype", ["float32", "int64", "float16"])
@pytest.mark.parametrize("value", [0, -0.0, 7])
def test_large_fills_keep_their_bits_and_their_bounds(native, dtype, value):
    room = np.ones((3, 30_011), dtype)
    native.fill(value, out=room[:, 5:-3])
    expected = np.ones_like(room)
    expected[:, 5:-3] = value
    assert room.tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", ["float32", "int64", "bool"])
def test_rows_are_gathered_from_several_tables(native, rng, dtype):
    tables = [scrambled(rng, normal(rng, (n, 37), 9).astype(dtype)) for n in (5, 0, 900, 1)]
    index = rng.integers(906, size=(1, 2000)).astype(pick(rng, ("int32", "int64")))
    found = native.gather_joined(tables, index, "a row")
    np.testing.assert_array_equal(found, np.concatenate(tables)[index[0]], strict=True)
    index[0, 7] = 906
    with pytest.raises(OutOfRangeError, match=r"a row must lie in \[0, 906\), but holds 906"):
        native.gather_joined(tables, index, "a row")


@pytest.mark.parametrize("how", ["max", "min"])
def test_extremes_of_rows_of_every_short_length(native, rng, how):
    for length in range(2, 70):
        x = normal(rng, (length + 2, length)) + (-9 if how == "max" else 9)
        np.fill_diagonal(x, 0.5)
        x[-1, rng.integers(length)] = np.nan
        check(native, "reduce", x, how, (1,))
