"""Cases that Paddle 1.8.5 gets wrong or refuses, against float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import gpugraph as gg
from gpugraph.fluid import layers
from gpugraph.fluid.dygraph import BatchNorm, Conv2D, Linear
from tests.support import assert_close, normal, variable

quick = settings(derandomize=True, max_examples=200, deadline=None, database=None)


def test_arguments_that_paddle_drops_are_warned_of(place):
    x = normal(9).astype(np.float64)
    with pytest.warns(UserWarning, match="beta has no effect"):
        assert_close(layers.swish(variable(x), beta=1.7), x / (1 + np.exp(-x)))
    with pytest.warns(UserWarning, match="act has no effect"):
        assert_close(layers.scale(variable(x), 2, 1, act="relu"), 2 * x + 1)


def test_halves_round_away_from_zero(place):
    assert layers.round(variable([-2.5, -0.5, 0.5, 1.5, 2.5])).numpy().tolist() == [-3, -1, 1, 2, 3]


def test_the_loss_is_not_capped_and_ignored_rows_get_no_gradient(place):
    logits = variable([[0, -200], [1, 2]])
    loss = layers.softmax_with_cross_entropy(logits, gg.to_variable(np.array([[1], [-100]])))
    loss.backward()
    assert_close(loss, [[200.0], [0]])
    assert_close(logits.gradient(), [[1.0, -1], [0, 0]])


def test_the_gradient_of_a_product_with_zeros(place):
    x = variable([[0, 2, 3], [0, 0, 5]])
    layers.reduce_prod(x, 1).backward()
    assert x.gradient().tolist() == [[6, 0, 0], [0, 0, 0]]


def test_numbers_compare_exactly_with_integers(place):
    x = gg.to_variable(np.array([0, 1, 200], np.uint8))
    assert (x >= 0.5).numpy().tolist() == [False, True, True]
    assert (x > -1).numpy().all()


def test_matmul_broadcasts_batches(place):
    a, b = normal(2, 1, 3, 4), normal(5, 4, 2)
    assert_close(layers.matmul(variable(a), variable(b)), a.astype(np.float64) @ b)


def test_batch_norm_of_values_far_from_zero(place):
    x = normal(8, 3, 40, 40) + 1000
    wide = x.astype(np.float64)
    axes = (0, 2, 3)
    expected = (wide - wide.mean(axes, keepdims=True)) / np.sqrt(
        wide.var(axes, keepdims=True) + 1e-5
    )
    assert_close(BatchNorm(3)(gg.to_variable(x)), expected, 1e-4)


def test_float16_and_empty_batches_pass_through_layers(place):
    conv, norm, dense = (
        Conv2D(2, 3, 3, dtype="float16"),
        BatchNorm(3),
        Linear(12, 2, dtype="float16"),
    )
    norm.eval()
    for batch in (2, 0):
        x = variable(normal(batch, 2, 4, 4), "float16")
        out = layers.softmax(dense(layers.reshape(norm(conv(x)), [0, -1])))
        out.backward()
        assert (out.shape, out.numpy().dtype) == ([batch, 2], np.float16)
        assert_close(out.numpy().sum(1), np.ones(batch), 1e-3)
        assert x.gradient().shape == (batch, 2, 4, 4)


@quick
@given(st.data())
def test_indexing_is_numpys(data):
    values = normal(*data.draw(arrays.array_shapes(max_dims=4, max_side=4)))
    key = data.draw(arrays.basic_indices(values.shape, allow_newaxis=True))
    items = key if isinstance(key, tuple) else (key,)
    if any(isinstance(item, slice) and item.step not in (None, 1) for item in items):
        # Paddle then keeps the axes that integers pick from.
        items = tuple(slice(i, i + 1 or None) if isinstance(i, int) else i for i in items)
    with gg.guard(gg.CPUPlace()):
        found = gg.to_variable(values)[key].numpy()
    np.testing.assert_array_equal(found, np.atleast_1d(values[items]), strict=True)


@quick
@given(arrays.mutually_broadcastable_shapes(num_shapes=2, min_dims=1, max_side=3))
def test_gradients_undo_broadcasting(shapes):
    a, b = (normal(*shape, seed=i) for i, shape in enumerate(shapes.input_shapes))
    with gg.guard(gg.CPUPlace()):
        x, y = variable(a), variable(b)
        out = x * y
        out.backward()
    assert_close(out, a * b)
    assert x.gradient().shape == a.shape
    # The product is linear in x, so x . dx is its sum.
    assert (x.gradient() * a).sum() == pytest.approx((a * b).sum(), abs=1e-4)


def test_paddles_flag_for_repeatable_runs_is_our_switch():
    flag, before = "FLAGS_cudnn_deterministic", gg.set_deterministic(False)
    try:
        assert gg.fluid.get_flags(flag) == {flag: False}
        gg.fluid.set_flags({flag: True})
        assert gg.fluid.get_flags(flag) == {flag: True}
    finally:
        assert gg.set_deterministic(before) is True


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_clip_bounds_beyond_the_integers_leave_them_alone(place, dtype):
    x = np.array([-7, 0, 9], dtype)
    for low, high in ((-3e38, 3e38), (-3e38, 5), (-2, np.inf)):
        assert layers.clip(gg.to_variable(x), low, high).numpy().tolist() == [*x.clip(low, high)]
