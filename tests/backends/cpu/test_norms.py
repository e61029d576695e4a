"""The compiled norms and softmax at every level, and on several thread counts."""

import numpy as np
import pytest

from gpugraph.backends import cpu
from gpugraph.backends.base import Call
from gpugraph.backends.norms import LONGEST_ROW
from gpugraph.errors import OutOfRangeError
from tests.backends import norm_checks
from tests.backends.checks import sample, scattered
from tests.backends.norm_checks import ACTIVATIONS, IMAGES, ROWS


def on_any_threads(check, native, *args, **options):
    results = []
    for threads in (1, 3):
        cpu.set_num_threads(threads)
        results.append(check(native, np.random.default_rng(0), *args, **options))
    for one, other in zip(*results, strict=True):
        np.testing.assert_array_equal(one, other)


@pytest.mark.parametrize("image", IMAGES)
def test_batch_norm(native, image):
    for activation in ACTIVATIONS:
        on_any_threads(norm_checks.check_batch_norm, native, image, activation)


@pytest.mark.parametrize("shape", [(4099, 67), (70, 2100), (40, 3, 2099), (3, 150, 300)], ids=str)
def test_batch_norm_in_many_blocks(native, monkeypatch, shape):
    monkeypatch.setitem(IMAGES, "large", (shape, 1, np.asarray))
    on_any_threads(norm_checks.check_batch_norm, native, "large", "relu")


def test_rows(native, rng):
    for shape in [*ROWS, (4500, 33)]:
        on_any_threads(norm_checks.check_rows, native, shape)
    norm_checks.check_rows(native, rng, (3, 5, 21), arranged=scattered)
    norm_checks.check_cross_entropy(native, rng, (5, 9), "int32")


def test_extremes(native, rng):
    norm_checks.check_extremes(native, rng)


def test_a_plan_reads_strided_rows_at_each_replay(native, rng):
    x, (rows, y) = scattered(sample(rng, (5, 21))), np.zeros((2, 5, 21), "float32")
    replay = native.plan(
        [Call("layer_norm", (x, None, None, 1, 0.01), rows), Call("softmax", (rows, -64, True), y)]
    )
    x[...] = sample(rng, x.shape)
    replay()
    unit, _ = norm_checks.normalised(x.astype(np.float64), x, 1, 0.01)
    norm_checks.compare(native, [y], [norm_checks.log_softmax(unit)])


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_plan_checks_its_labels_at_each_replay(native, rng, dtype):
    x, label = sample(rng, (4, 7)), np.zeros((4, 3), dtype)[:, :1]
    out = [np.zeros((4, width), "float32") for width in (1, 2)]
    replay = native.plan([Call("cross_entropy", (x, label, -100, "Label"), out)])
    label[:, 0] = 6, -100, 0, 3
    replay()
    expected = -norm_checks.log_softmax(x.astype(np.float64))[range(4), [6, 0, 0, 3]] * [1, 0, 1, 1]
    norm_checks.compare(native, out[:1], [expected[:, None]])
    label[2] = 7
    with pytest.raises(OutOfRangeError, match=r"Label must lie in \[0, 7\), but holds 7"):
        replay()


def test_what_is_declined(native):
    assert not native.offers("softmax", np.zeros((2, 3)), 1)
    assert not native.offers("softmax", np.zeros((1,) * 9, "float32"), 8)
    assert not native.offers("layer_norm", np.zeros((1, 2, LONGEST_ROW), "float32"), 1)
