"""Searches, running totals and region products at every level, against NumPy."""

from itertools import accumulate

import numpy as np
import pytest

from gpugraph.backends.base import Call, Window
from gpugraph.backends.cpu.sorting import stable_order
from gpugraph.errors import OutOfRangeError
from tests.backends.checks import REFERENCE, channels_last, check, sample, scattered


def awkward(rng, shape):
    """Ties, both zeros, both infinities, and NaNs of both signs."""
    x = sample(rng, shape, "int32").astype(np.float32)
    for number, value in zip((0, 1, 2, 3, 4), (-0.0, 0.0, np.inf, -np.inf, -np.nan), strict=True):
        x[(x == number) & (rng.random(shape) < (0.02 if number > 1 else 1))] = value
    x[rng.random(shape) < 0.002] = np.nan
    return x


@pytest.mark.parametrize("smallest", [False, True])
@pytest.mark.parametrize("shape", [(2, 19, 2100), (3, 70, 9), (200, 5, 1), (1, 1, 40)])
def test_argmax_along_any_axis(native, rng, shape, smallest):
    x = awkward(rng, shape)
    x[0, :, 0] = np.inf if smallest else -np.inf
    for given in (x.transpose(0, 2, 1), x.transpose(2, 0, 1), scattered(x).transpose(0, 2, 1)):
        check(native, "argmax", given, smallest)


@pytest.mark.parametrize("channels", [1, 21, 150])
def test_region_argmax(native, rng, channels):
    windows = np.int64([(0, 5, 7), (9, 2, 3), (34, 1, 1), (3, 0, 2), (3, 2, -1), (2, 1, 30)])
    check(native, "region_argmax", awkward(rng, (35, channels)), windows, 7)


def test_a_window_outside_the_pixels_is_refused(native, rng):
    with pytest.raises(OutOfRangeError, match="within the pixels"):
        native.region_argmax(sample(rng, (35, 3)), np.int64([(30, 2, 2)]), 7)


def test_picking_by_maxima(native, rng):
    x, values = sample(rng, (2, 70, 7, 6), "int32").astype("f4"), sample(rng, (2, 70, 7, 6))
    for given in (values, channels_last(values), scattered(values)):
        window = Window((3, 2), (2, 1), (1, 0), (1, 3))
        check(native, "max_pool_pick", x, given, window, exact=True, takes_out=False)


@pytest.mark.parametrize(("length", "count"), [(1, 1), (9, 9), (70, 2), (5000, 5), (5000, 900)])
def test_largest_is_the_start_of_a_stable_order(native, rng, length, count):
    x = np.vstack([awkward(rng, (3, length)), sample(rng, (4, length))])
    x[0], x[3], x[4], x[5] = np.nan, np.sort(x[3]), -np.inf, -abs(x[5])
    expected = length - 1 - np.argsort(x[:, ::-1], kind="stable")[:, ::-1]
    for given in (x, scattered(x)):
        np.testing.assert_array_equal(native.largest(given, count), expected[:, :count])


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_running_totals(native, rng, axis):
    x, odd = sample(rng, (3, 4000, 11)) + 1, awkward(rng, (3, 50, 11))
    sums = np.cumsum(x, axis, np.float64)
    np.testing.assert_allclose(native.running(scattered(x), "sum", axis), sums, 1e-6)
    np.testing.assert_array_equal(
        native.running(odd, "min", axis), np.minimum.accumulate(odd, axis)
    )


@pytest.mark.parametrize("wanted", range(4))
@pytest.mark.parametrize(("depth", "channels"), [(3, 3), (150, 150), (2, 12)])
def test_region_product(native, rng, depth, channels, wanted):
    shapes = [(3, 2, 3, depth), (2, 5, 6, channels), (3, 2, 5), (3, 3, 6)]
    factors = [sample(rng, shape) for shape in shapes]
    factors[1] = scattered(factors[1])
    bins = [(0, 3), (2, 5), (0, 2), (3, 3), (1, 6)]
    spans = np.int64([[(image, image + 1), (0, 5), (0, 6), *bins] for image in (0, 1, 1)])
    del factors[wanted]
    check(native, "region_product", *factors, spans, wanted, shapes[wanted])


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integers_are_scattered_exactly(native, rng, dtype):
    updates = sample(rng, (2, 50, 3), dtype) + np.iinfo(dtype).max // 3
    index = rng.integers(0, 7, (2, 50))
    for given in (updates, scattered(updates), updates[..., :1]):
        expected = REFERENCE.scatter_add(given, index, 7, "a row")
        np.testing.assert_array_equal(native.scatter_add(given, index, 7, "a row"), expected)


def test_stable_order(rng):
    few, wide = sample(rng, (3, 700), "int64"), rng.integers(-(2**63), 2**63, (3, 700))
    floats = awkward(rng, (700, 3)).T
    for x in (floats, floats.astype("f8"), rng.random(900), few, few << 53, few << 49, wide):
        np.testing.assert_array_equal(stable_order(x), np.argsort(x, kind="stable"))


def test_running_sums_along_rows_of_any_count_and_length(native, rng):
    for shape in [(1, 1), (3, 15), (17, 16), (40, 1001)]:
        x = sample(rng, shape)
        expected = np.cumsum(x, 1, np.float64).astype(np.float32)
        np.testing.assert_array_equal(native.running(x, "sum", 1), expected)


def test_wide_integers_whose_leading_bits_tie_are_still_in_order(rng):
    x = rng.integers(-(2**62), 2**62, 5000)
    for keys in (x, np.concatenate([x + 1, x])):
        np.testing.assert_array_equal(stable_order(keys), np.argsort(keys, kind="stable"))


@pytest.mark.parametrize("dtype", ["int32", "int64", "float64"])
def test_running_totals_of_other_types_at_once_and_in_a_plan(native, rng, dtype):
    x = rng.integers(-99, 99, (5, 40)).astype(dtype)
    out, expected = np.empty_like(x), np.array([list(accumulate(row)) for row in x.tolist()], dtype)
    native.plan([Call("running", (x, "sum", 1), out)])()
    for found in (out, native.running(x, "sum", 1)):
        np.testing.assert_array_equal(found, expected, strict=True)
