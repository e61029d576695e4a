"""The operators that only Paddle 2 and 3 have, against NumPy and against trying every path."""

import itertools

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.errors import OutOfRangeError, ShapeError
from gpugraph.fluid import layers
from gpugraph.ops.declare import OPERATORS
from tests.support import assert_close, normal


def run(type, *arrays, **attrs):
    out = OPERATORS[type].call(*map(gg.to_variable, arrays), **attrs)
    return [x.numpy() for x in out] if isinstance(out, tuple) else out.numpy()


@pytest.mark.parametrize("shape", [(1, 1), (2, 3, 2, 2), (4, 9, 9), (0, 3, 3)])
def test_matrices(place, shape):
    x, y = normal(*shape).astype("float64"), normal(*shape[:-1], 2, seed=1).astype("float64")
    x[..., 0, 0] *= shape[-1] == 1  # it takes a pivot from another row
    definite = x @ x.swapaxes(-1, -2) + np.eye(shape[-1])
    for actual, expected in [
        (run("inverse", x), np.linalg.inv(x)),
        (run("solve", x, y), np.linalg.solve(x, y)),
        (run("determinant", x), np.atleast_1d(np.linalg.det(x))),
        (run("slogdeterminant", x), np.stack(np.linalg.slogdet(x))),
        (run("cholesky", np.tril(definite)), np.linalg.cholesky(definite)),
        (
            run("cholesky", np.triu(definite), upper=True),
            np.linalg.cholesky(definite).swapaxes(-1, -2),
        ),
    ]:
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-12)
        assert actual.shape == expected.shape


def test_a_singular_matrix_has_no_inverse_that_looks_like_one(place):
    x = np.float32([[1, 2, 3], [2, 4, 6], [4, 8, 1]])
    assert run("determinant", x).tolist() == [0]
    assert not np.isfinite(run("inverse", x)).all()
    with pytest.raises(ShapeError, match="square"):
        run("inverse", x[:2])


def test_the_gradient_of_an_inverse(place):
    x, weights = (normal(3, 3, seed=seed).astype("float64") for seed in (0, 1))
    given = gg.to_variable(x)
    given.stop_gradient = False
    layers.reduce_sum(OPERATORS["inverse"].call(given) * gg.to_variable(weights)).backward()
    flipped = np.linalg.inv(x).T
    assert_close(given.gradient(), -flipped @ weights @ flipped, 1e-9)


@pytest.mark.parametrize("length", [0, 1, 2, 7, 8, 9])
def test_running_results(place, length):
    x = np.round(2 * normal(3, length, 2))
    np.testing.assert_array_equal(run("cumprod", x, dim=1), np.cumprod(x, 1), strict=True)
    totals = np.logaddexp.accumulate(50.0 * x, 1)
    np.testing.assert_allclose(run("logcumsumexp", 50 * x, axis=1), totals, 1e-5, 1e-6)
    for type, extreme in (("cummax", np.maximum), ("cummin", np.minimum)):
        out, index = run(type, x, axis=1)
        np.testing.assert_array_equal(out, extreme.accumulate(x, 1), strict=True)
        for i, j, k in np.ndindex(x.shape):
            assert index[i, j, k] == np.flatnonzero(x[i, : j + 1, k] == out[i, j, k])[-1]


@pytest.mark.parametrize("length", [0, 1, 4, 7])
@pytest.mark.parametrize("side", ["left", "right"])
def test_search(place, length, side):
    edges, values = np.sort(np.round(normal(2, length))), np.round(normal(2, 20, seed=1))
    values[:, :3] = np.nan, np.inf, -np.inf
    rows = [np.searchsorted(*pair, side) for pair in zip(edges, values, strict=True)]
    np.testing.assert_array_equal(run("searchsorted", edges, values, right=side == "right"), rows)
    shared = run("searchsorted", edges[0], values, right=side == "right")
    np.testing.assert_array_equal(shared, np.searchsorted(edges[0], values, side))


@pytest.mark.parametrize("marks", [False, True])
def test_viterbi_finds_the_best_of_all_paths(place, marks):
    emission, moves, lengths = normal(3, 5, 4), normal(4, 4, seed=1), np.array([4, 1, 3])

    def score(steps, path):
        total = steps[range(len(path)), path].sum() + moves[path[:-1], path[1:]].sum()
        return total + marks * (moves[-1, path[0]] + moves[-2, path[-1]])

    scores, paths = run("viterbi_decode", emission, moves, lengths, include_bos_eos_tag=marks)
    for steps, length, found, path in zip(emission, lengths, scores, paths, strict=True):
        best = max(
            (score(steps, p), p) for p in map(list, itertools.product(range(4), repeat=length))
        )
        assert (found, path.tolist()) == (
            pytest.approx(best[0], 1e-5),
            best[1] + [0] * (4 - length),
        )
    with pytest.raises(OutOfRangeError, match="Length"):
        run("viterbi_decode", emission, moves, lengths + 2)
