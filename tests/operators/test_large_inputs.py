"""Formulas and kernels that take another way once their input outgrows the samples."""

import collections

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.fluid import layers as L
from gpugraph.ops.detection.overlaps import overlaps
from tests.files.onnx_runtime import Exported
from tests.support import Net, assert_close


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


@pytest.mark.parametrize(("dtype", "bits"), [("int32", 31), ("int64", 51), ("int64", 63)])
def test_integer_quotients_of_many_divisors_are_exact(on_cpu, dtype, bits):
    random = np.random.default_rng(0)
    x, y = random.integers(1 - 2**bits, 2**bits - 1, (2, 1200))
    y = (y >> random.integers(bits, size=1200)) | 1
    x[:600] -= np.fmod(x[:600], y[:600]) + np.sign(x[:600])  # just short of a multiple
    pairs = zip(x.tolist(), y.tolist(), strict=True)
    expected = [abs(a) // abs(b) * (-1 if a * b < 0 else 1) for a, b in pairs]
    found = L.elementwise_floordiv(*(gg.to_variable(each.astype(dtype)) for each in (x, y)))
    assert found.numpy().tolist() == expected


def test_choices_among_many_integers(on_cpu):
    ids = np.random.default_rng(0).integers(100, size=(9000, 1))
    found = L.shard_index(gg.to_variable(ids), 100, 4, 1, -7).numpy()
    np.testing.assert_array_equal(found, np.where(ids // 25 == 1, ids - 25, -7))
    drawn = L.randint(-3, 4, [9000]).numpy()
    assert set(drawn.tolist()) == set(range(-3, 4))


@pytest.mark.parametrize("spread", [1, 10**12])
def test_unique_of_close_and_of_distant_integers(on_cpu, spread):
    x = np.random.default_rng(0).integers(-200, 200, 500) * spread
    values, index, counts = (y.numpy() for y in L.unique_with_counts(gg.to_variable(x)))
    expected = collections.Counter(x.tolist())
    assert (values.tolist(), counts.tolist()) == ([*expected], [*expected.values()])
    np.testing.assert_array_equal(values[index], x)


IMAGES = np.arange(4 * 3 * 9 * 14, dtype="float32").reshape(4, 3, 9, 14)


def crop(x):
    return L.random_crop(x[:, :, :, ::2], [2, 5, 4])


def check_crops(parts):
    for image, part in zip(IMAGES[..., ::2], parts, strict=True):
        ((c, i, j),) = np.argwhere(image == part[0, 0, 0])
        np.testing.assert_array_equal(part, image[c : c + 2, i : i + 5, j : j + 4])


def test_crops_are_windows_of_their_own_images(place):
    for run in (crop, *[gg.compile_step(crop)] * 3):
        check_crops(run(gg.to_variable(IMAGES)).numpy())


def test_crops_export_with_a_free_batch(on_cpu, tmp_path):
    _, program = gg.trace(Net(lambda _, x: crop(x)), [gg.to_variable(IMAGES[:2])])
    check_crops(*Exported(program, tmp_path / "m.onnx")(IMAGES))


@pytest.mark.parametrize("dent", [(3, 3), (1, 1)], ids=["convex", "concave"])
@pytest.mark.parametrize("start", range(4))
def test_the_overlap_of_quadrilaterals(dent, start):
    square, kite = np.float32([0, 0, 4, 0, 4, 4, 0, 4]), np.float32([[0, 0], [4, 0], dent, [0, 4]])
    for corners in (kite, kite[::-1]):
        found = overlaps(square[None], np.roll(corners, start, 0).reshape(1, 8), True)
        assert found == pytest.approx(4 * dent[0] / 16)
