import gc
import weakref

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import errors, fluid
from gpugraph.fluid import layers
from gpugraph.fluid.dygraph import Linear, grad
from tests.support import variable


def test_backward_sums_over_paths_and_fills_intermediates(place):
    x = variable([1, 2])
    square = x * x
    (square * 3 + square + x).backward()
    assert x.gradient().tolist() == [9, 17]
    assert square.gradient().tolist() == [4, 4]


def test_backward_overwrites_unless_asked_to_accumulate(place):
    x = variable([1, 2])
    (x * 2).backward()
    (x * 3).backward()
    assert x.gradient().tolist() == [3, 3]
    (x * 4).backward(accumulate=True)
    assert x.gradient().tolist() == [7, 7]
    x.clear_gradient()
    assert x.gradient().tolist() == [0, 0]


def test_stop_gradient_counts_before_and_after_the_forward_pass(on_cpu):
    x = variable([1, 2])
    early, late = x * 10, x * 100
    early.stop_gradient = True
    total = x + early + late + x.detach()
    late.stop_gradient = True
    total.backward()
    assert x.gradient().tolist() == [1, 1]


def test_eval_does_not_stop_recording(on_cpu):
    layer = Linear(2, 1)
    layer.eval()
    layer(variable([[1, 2]])).backward()
    assert layer.weight.gradient().tolist() == [[1], [2]]


def test_a_freed_graph_is_refused_and_a_retained_one_is_not(on_cpu):
    x = variable([1, 2])
    shared = x * x
    first = shared * 2
    first.backward(retain_graph=True)
    first.backward()
    with pytest.raises(errors.GradientError, match="retain_graph=True"):
        (shared * 3 + x).backward()
    with pytest.warns(UserWarning, match="did nothing"):
        first.backward()
    assert x.gradient().tolist() == [4, 8]


def test_a_freed_input_of_grad_does_not_hide_the_path_to_another(on_cpu):
    x = variable([1, 2])
    hidden = x * 3
    hidden.backward()
    with pytest.raises(errors.GradientError, match="retain_graph=True"):
        grad(hidden + x, [hidden, x])
    later = hidden * 2
    found = grad(later * 5 + hidden, [later, hidden])
    assert [g.numpy().tolist() for g in found] == [[5, 5], [11, 11]]


def test_gradients_use_the_values_of_the_forward_pass(place):
    x, w = variable([1, 2]), layers.create_parameter([2], "float32")
    w.set_value(np.array([3, 4], np.float32))
    y = x * w
    w.set_value(np.zeros(2, np.float32))
    y.backward()
    assert x.gradient().tolist() == [3, 4]


@pytest.mark.parametrize("run_backward", [False, True])
def test_saved_values_are_freed_without_the_cycle_collector(on_cpu, run_backward):
    gc.disable()
    try:
        hidden = layers.tanh(variable([1, 2]))
        saved = weakref.ref(hidden._data)
        out = hidden * hidden
        del hidden
        assert saved() is not None
        if run_backward:
            out.backward()
        else:
            del out
        assert saved() is None
    finally:
        gc.enable()


def test_a_long_chain_needs_no_recursion(on_cpu):
    x = variable([1])
    for differentiate in (True, False):
        y = x
        for _ in range(30000):
            y = y + x
        if differentiate:
            y.backward()
        del y
    assert x.gradient().tolist() == [30001]


def test_grad_to_third_order(place):
    x = variable([1, 2])
    y = x**4
    for expected in ([4, 32], [12, 48], [24, 48]):
        (y,) = grad(y, x, create_graph=True)
        assert y.numpy().tolist() == expected
    assert x.gradient() is None


def test_a_gradient_penalty_trains_the_weights(place):
    layer, x = Linear(2, 1), variable([[1, 2]])
    (slope,) = grad(layer(x), x, create_graph=True)
    layers.reduce_sum(slope * slope).backward()
    np.testing.assert_allclose(layer.weight.gradient(), 2 * layer.weight.numpy())


def test_the_options_of_grad(on_cpu):
    x, unused = variable([1, 2]), variable([0])
    blocked = x * 100
    outputs = [x * 2 + blocked, x * 3]
    weights = [gg.to_variable(np.array([1, 10], np.float32)), None]
    found, nothing = grad(
        outputs, [x, unused], weights, retain_graph=True, allow_unused=True, no_grad_vars=blocked
    )
    assert (found.numpy().tolist(), found.stop_gradient, nothing) == ([5, 23], True, None)
    with pytest.raises(errors.GradientError, match=r"do not depend on inputs\[0\]"):
        grad(outputs, unused)
    with pytest.raises(errors.GradientError, match="stop_gradient"):
        grad(outputs, weights[0])
    with pytest.raises(errors.ShapeError, match=r"grad_outputs\[0\] has shape \[1\]"):
        grad(outputs[0], x, unused)


def test_momentum_moves_a_parameter_whose_gradient_was_cleared(place):
    w = layers.create_parameter([1], "float32", is_bias=True)
    optimizer = fluid.optimizer.Momentum(1.0, 0.5, [w])
    loss = w * 2
    loss.backward()
    for expected in (-2, -3):
        optimizer.minimize(loss)
        optimizer.clear_gradients()
        assert w.numpy().tolist() == [expected]


def test_a_reused_input_buffer_does_not_change_the_gradients(on_cpu):
    layer, buffer = Linear(2, 1), np.array([[1, 2]], np.float32)
    out = layer(gg.to_variable(buffer))
    buffer.fill(0)
    out.backward()
    assert layer.weight.gradient().tolist() == [[1], [2]]


def test_backward_without_a_graph_warns(on_cpu):
    with gg.no_grad(), pytest.warns(UserWarning, match="check no_grad"):
        (variable([1]) * 2).backward()


def test_an_optimizer_trains_what_is_added_to_its_list_later(on_cpu):
    parameters = []
    optimizer = fluid.optimizer.SGD(1.0, parameters)
    parameters.append(w := layers.create_parameter([1], "float32", is_bias=True))
    w.backward()
    optimizer.minimize(w)
    assert float(w) == -1


def test_pieces_that_are_unused_or_stopped_have_zero_gradients(place):
    x = variable(np.arange(12).reshape(2, 6))
    first, _, stopped, empty, last = layers.split(x, [1, 2, 1, 0, 2], dim=1)
    terms = [first * 2, first, stopped, empty, last * last, x * 100]
    loss = layers.sums([layers.reduce_sum(term) for term in terms])
    stopped.stop_gradient = True
    loss.backward()
    assert (x.gradient() - 100).tolist() == [[3, 0, 0, 0, 8, 10], [3, 0, 0, 0, 20, 22]]
    assert first.gradient().tolist() == [[3], [3]]


def test_each_piece_can_have_a_backward_of_its_own(place):
    x = variable([1, 2, 3])
    a, b, c = layers.split(x, 3)
    (a * 2).backward()
    (b * 3).backward()
    assert x.gradient().tolist() == [0, 3, 0]
    loss = c * 4
    for _ in range(2):
        loss.backward(retain_graph=True, accumulate=True)
    assert x.gradient().tolist() == [0, 3, 8]


def test_grad_of_and_through_pieces(place):
    x = variable([2, 3, 5])
    a, b, _ = layers.split(x, 3)
    y = a * a * b
    assert grad(y, b, retain_graph=True)[0].numpy().tolist() == [4]
    assert grad(y, x, retain_graph=True, no_grad_vars=b)[0].numpy().tolist() == [12, 0, 0]
    (first,) = grad(y, x, create_graph=True)
    assert first.numpy().tolist() == [12, 4, 0]
    assert grad(first, x)[0].numpy().tolist() == [10, 4, 0]
