"""The kernels that serve many arrays at once, against NumPy in float64."""

import numpy as np
import pytest

from gpugraph.backends import cpu
from gpugraph.backends.updates import Term, Update
from gpugraph.errors import DTypeError, PlaceError
from tests.backends.checks import (
    FLOATS,
    REFERENCE,
    TOLERANCES,
    channels_last,
    map_arrays,
    sample,
    scattered,
    shifted,
    upload,
)
from tests.support import assert_close


def rule(x, y, factor, number):
    mixed = x * number + y
    size = abs(mixed).sqrt()
    return x - size * factor, mixed, y.above(0, mixed * 2, 0.5)


UPDATE = Update(rule, 4)


def expected(x, y, factor, number):
    x, y, factor = (np.asarray(each, np.float64) for each in (x, y, factor))
    mixed = x * number + y
    return x - np.sqrt(abs(mixed)) * factor, mixed, np.where(y > 0, mixed * 2, 0.5)


@pytest.fixture(params=["reference", "cpu", "cuda"])
def any_backend(request):
    if request.param == "cuda":
        return request.getfixturevalue("gpu")
    return cpu.open_backend() if request.param == "cpu" else REFERENCE


def awkward_pairs(rng, dtype):
    """Sizes around a pack and a block, in every kind of layout."""

    def pair(*shape):  # the sum stays clear of 0, where a root magnifies rounding
        x, y = sample(rng, shape, dtype), sample(rng, shape, dtype)
        return np.asarray(np.copysign(x, y)), y

    plain = [pair(*shape) for shape in [(), (1,), (7,), (0, 3), (4096,), (3, 1367), (40001,)]]
    (a, b), (c, d), (e, f) = pair(6, 5, 3, 3), pair(70, 61), pair(3, 2, 3, 2, 3)
    return [
        *plain,
        (a, channels_last(b)),
        (channels_last(a), channels_last(b)),
        (scattered(a), b),
        (c, np.asfortranarray(d)),
        (shifted(c), d),
        (abs(c), np.broadcast_to(np.ones(61, dtype), c.shape)),
        (np.broadcast_to(np.zeros(1, dtype), c.shape), d),
        (e, np.asfortranarray(f)),
    ]


@pytest.mark.parametrize("dtype", FLOATS)
def test_update_all(any_backend, rng, dtype):
    jobs = [
        [x, y, sample(rng, (), dtype), 0.25 * (i + 1)]
        for i, (x, y) in enumerate(awkward_pairs(rng, dtype))
    ]
    given = map_arrays(lambda x: upload(any_backend, x), jobs)
    for job, arrays, results in zip(
        jobs, given, any_backend.update_all(given, UPDATE), strict=True
    ):
        for result, values in zip(results, expected(*job), strict=True):
            assert result.dtype == dtype
            assert_close(any_backend.to_host(result), values, 2 * TOLERANCES[dtype])
        np.testing.assert_array_equal(any_backend.to_host(arrays[0]), job[0])
    assert any_backend.update_all([], UPDATE) == []


def test_results_may_differ_in_dtype(any_backend, rng):
    def accumulate(half, total):
        total = Term("to_float32", half) + total
        return Term("to_float16", total), total

    x, y = sample(rng, 4099, "float16"), sample(rng, 4099)
    job = [any_backend.from_host(x), any_backend.from_host(y)]
    [(narrow, wide)] = any_backend.update_all([job], Update(accumulate, 2))
    np.testing.assert_array_equal(any_backend.to_host(wide), x + y, strict=True)
    np.testing.assert_array_equal(any_backend.to_host(narrow), (x + y).astype(x.dtype), strict=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_sums_of_squares(any_backend, rng, dtype):
    arrays = [x for pair in awkward_pairs(rng, dtype) for x in pair]
    arrays.append(np.full(9, 300, dtype))  # whose square is beyond float16
    sums = any_backend.to_host(
        any_backend.sums_of_squares([upload(any_backend, x) for x in arrays])
    )
    assert sums.dtype == np.promote_types(dtype, np.float32)
    exact = [np.square(x, dtype=np.float64).sum() for x in arrays]
    np.testing.assert_allclose(sums, exact, TOLERANCES[sums.dtype.name])


def test_cuda_refuses_arrays_that_it_would_misread(gpu):
    single, double = (gpu.full((4,), 1, np.dtype(name)) for name in ("float32", "float64"))
    with pytest.raises(DTypeError, match="got float32, float64, float32"):
        gpu.update_all([[single, single, single, 1], [single, double, single, 1]], UPDATE)
    with pytest.raises(DTypeError, match="expected float32 arrays, got float64"):
        gpu.sums_of_squares([single, double])
    with pytest.raises(PlaceError):
        gpu.update_all([[single, np.ones(4, "float32"), single, 1]], UPDATE)
