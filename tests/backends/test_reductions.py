import numpy as np
import pytest

from tests.backends.checks import channels_last, check, sample, scattered, shifted


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((), ()),
        ((5, 7), ()),
        ((70001,), (0,)),
        ((80000,), (0,)),
        ((3, 40000), (1,)),
        ((300, 10), (1,)),
        ((9001, 3), (0,)),
        ((5000, 72), (0,)),
        ((3, 40000), (0,)),
        ((5, 6, 7, 8), (0, 2, 3)),
        ((5, 6, 7, 8), (1,)),
        ((0, 4), (0,)),
        ((0, 4), (1,)),
    ],
)
def test_mean_of_any_shape(backend, rng, shape, axes):
    check(backend, "reduce", np.asarray(sample(rng, shape) + 1), "mean", axes)


@pytest.mark.parametrize("arrange", [channels_last, scattered, shifted])
@pytest.mark.parametrize("axes", [(0, 2, 3), (1,), (2, 3), (0, 1, 2, 3)])
def test_sum_of_any_layout(backend, rng, arrange, axes):
    check(backend, "reduce", arrange(sample(rng, (5, 8, 9, 12))), "sum", axes)


def test_a_broadcast_axis_counts_every_time(backend, rng):
    check(backend, "reduce", np.broadcast_to(sample(rng, 8), (700, 8)), "sum", (0,))


def test_sums_survive_cancellation(backend, rng):
    big = sample(rng, (4, 8, 50, 50)) * 1e4
    x = channels_last(np.concatenate([big, sample(rng, big.shape), -big]))
    check(backend, "reduce", x, "mean", (0, 2, 3))


@pytest.mark.parametrize(
    ("how", "dtype"),
    [
        ("sum", "float16"),
        ("sum", "float64"),
        ("sum", "int8"),
        ("mean", "int32"),
        ("prod", "int64"),
        ("max", "bool"),
        ("max", "int64"),
        ("min", "uint8"),
        ("min", "float16"),
    ],
)
def test_dtypes(backend, rng, how, dtype):
    x = sample(rng, (6, 9 if how == "prod" else 3001), dtype)
    x[0] = np.minimum(x[0], 0) - (x.dtype.kind in "if")
    check(backend, "reduce", x, how, (1,))


@pytest.mark.parametrize("how", ["sum", "prod", "max", "min"])
def test_nan_and_infinity_propagate(backend, rng, how):
    x = 1 + sample(rng, (5, 36)) / 10
    x[0, 0] = x[1, 35] = np.nan
    x[2], x[3, 4] = -np.inf, np.inf
    check(backend, "reduce", x, how, (1,))


@pytest.mark.parametrize("smallest", [False, True])
@pytest.mark.parametrize("length", [1, 13, 40000])
def test_argmax_finds_the_first_extreme_or_nan(backend, rng, smallest, length):
    x = sample(rng, (5, length), "int32").astype(np.float32)
    x[0, length // 2 :: 3], x[1], x[2] = np.nan, -np.inf, np.inf
    check(backend, "argmax", x, smallest)


def test_argmax_across_memory(backend, rng):
    check(backend, "argmax", sample(rng, (9000, 2, 4), "int64").T, False)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1,), (4, 128), (2, 3, 129), (3, 257), (2500,)])
def test_argsort_is_stable_with_nan_last(backend, rng, shape, descending):
    x = sample(rng, shape, "int32").astype(np.float32)
    x[x == 9], x[x == -9] = np.nan, -0.0
    check(backend, "argsort", x, descending)


@pytest.mark.parametrize("dtype", ["float16", "int64"])
def test_argsort_of_strided_rows(backend, rng, dtype):
    check(backend, "argsort", scattered(sample(rng, (300, 3, 2), dtype)).T, True)
