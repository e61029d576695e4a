"""Formulas and kernels that take another way once their input outgrows the samples."""

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.fluid import layers as L
from tests.support import assert_close


def distance(guess, truth):
    costs = list(range(len(truth) + 1))
    for i, a in enumerate(guess, 1):
        above, costs = costs, [i]
        for j, b in enumerate(truth):
            costs.append(min(above[j] + (a != b), above[j + 1] + 1, costs[j] + 1))
    return costs[-1]


def test_edit_distance_of_long_sequences(on_cpu):
    guess, truth = np.random.RandomState(0).randint(3, size=(2, 4, 150)).astype("int64")
    m, n = np.int64([150, 64, 0, 129]), np.int64([140, 150, 7, 0])
    found = L.edit_distance(
        *map(gg.to_variable, (guess, truth)), False, None, *map(gg.to_variable, (m, n))
    )[0]
    expected = [distance(guess[i, : m[i]], truth[i, : n[i]]) for i in range(4)]
    assert found.numpy().ravel().tolist() == expected


@pytest.mark.parametrize("odd", [1.0, 0.0, np.inf, np.nan, 1e-30])
def test_remainders_are_exact(on_cpu, odd):
    random = np.random.RandomState(0)
    x, y = (random.randn(2, 3000) * 10.0 ** random.randint(-2, 3, (2, 3000))).astype("float32")
    x[:500], x[500:600], y[-1] = y[:500] * random.randint(-9, 9, 500), x[500:600] * 1e-12, odd
    with np.errstate(all="ignore"):
        expected = np.remainder(x, y)
    found = L.elementwise_mod(gg.to_variable(x), gg.to_variable(y)).numpy()
    np.testing.assert_array_equal(found, expected)
    assert (np.signbit(found) == np.signbit(expected))[:-1].all()


@pytest.mark.parametrize("low", [0, -50])
def test_integer_quotients_round_toward_zero(on_cpu, low):
    x = np.arange(low, 900)
    assert ((gg.to_variable(x) / 7).numpy() == np.trunc(x / 7)).all()


def test_topk_of_a_long_row(place):
    x = np.random.RandomState(0).randint(50, size=(2, 3, 300)).astype("float32")
    expected = np.argsort(-x, kind="stable")[..., :5]
    fast = gg.compile_step(lambda x: L.topk(x, 5)[1])
    for _ in range(3):
        np.testing.assert_array_equal(fast(gg.to_variable(x)).numpy(), expected)


@pytest.mark.parametrize("kind", ["max", "avg"])
def test_an_infinity_stays_in_its_adaptive_windows(place, kind):
    x = np.random.RandomState(0).randn(2, 3, 7, 11).astype("float32")
    x[0, 1, 6, 2] = np.inf
    reduce, expected = np.max if kind == "max" else np.mean, np.zeros((2, 3, 3, 4))
    for i, j in np.ndindex(3, 4):
        window = x[:, :, i * 7 // 3 : -(-(i + 1) * 7 // 3), j * 11 // 4 : -(-(j + 1) * 11 // 4)]
        expected[:, :, i, j] = reduce(window, (2, 3))
    found = L.adaptive_pool2d(gg.to_variable(x), [3, 4], kind).numpy()
    assert (np.isinf(found) == np.isinf(expected)).all()
    assert_close(np.nan_to_num(found, posinf=0), np.nan_to_num(expected, posinf=0))
