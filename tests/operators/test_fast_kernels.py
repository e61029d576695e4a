"""Operators that run fast kernels in float32, against their formulas, which float64 takes."""

import weakref

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.errors import DTypeError, OutOfRangeError, ShapeError
from gpugraph.fluid import layers as L
from gpugraph.fluid.dygraph import BatchNorm, LayerNorm, grad
from gpugraph.ops.nn import norms
from tests.support import Net, assert_close, normal, op_types

SHAPE = 3, 8, 2, 4


def tensor(values, dtype="float32", tracked=True):
    x = gg.to_variable(np.array(values, dtype))
    x.stop_gradient = not tracked
    return x


def wave(*shape):
    return np.sin(np.arange(np.prod(shape)) * 1.7).reshape(shape).astype("float32")


def batch_norm(act, **options):
    def run(x, dtype):
        layer = BatchNorm(8, act, dtype=dtype, **options)
        for i, parameter in enumerate(layer.parameters()):
            parameter.set_value((wave(4, 8)[i] + [3, 0, 0, 2][i]).astype(dtype))
        return layer(x), [layer.weight, layer.bias], [layer._mean, layer._variance]

    return run


def layer_norm(x, dtype):
    scale, bias = (tensor(each, dtype) for each in wave(2, 8))
    return norms.layer_norm(x, scale, bias, begin_norm_axis=2), [scale, bias], []


def scaled_by_itself(x, dtype):
    return norms.layer_norm(x, L.reshape(x[0, 0], [8]), None, begin_norm_axis=2), [], []


def cross_entropy(soft, both=False):
    def run(x, dtype):
        classes = gg.to_variable(np.arange(48).reshape(3, 8, 2, 1) % 4)
        label = tensor(np.abs(wave(*SHAPE)), dtype, tracked=False) if soft else classes
        out = L.softmax_with_cross_entropy(x, label, soft, ignore_index=2, return_softmax=both)
        return out[1] * out[0] if both else out, [], []

    return run


CASES = {
    **{f"batch norm, {act}": batch_norm(act) for act in norms._MERGED},
    "batch norm, tanh": batch_norm("tanh"),
    "frozen batch norm": batch_norm("relu", use_global_stats=True),
    "layer norm": layer_norm,
    "layer norm scaled by its input": scaled_by_itself,
    "group norm": lambda x, dtype: (norms.group_norm(x, groups=2), [], []),
    "softmax": lambda x, dtype: (L.softmax(x), [], []),
    "log-softmax": lambda x, dtype: (L.log_softmax(x), [], []),
    "hard labels": cross_entropy(False),
    "soft labels": cross_entropy(True),
    "loss and softmax": cross_entropy(False, both=True),
}


def derivatives(run, dtype):
    x = tensor(normal(*SHAPE), dtype)
    y, parameters, state = run(x, dtype)
    inputs, loss = [x, *parameters], L.reduce_sum(y * y * tensor(wave(*y.shape), dtype, False))
    first = grad(loss, inputs, retain_graph=True)
    last = grad(loss, inputs[-1:], retain_graph=True)
    recorded = grad(loss, inputs, create_graph=True)
    second = grad([g * g for g in recorded], inputs)
    return [each.numpy() for each in (y, *state, *first, *last, *recorded, *second)]


@pytest.mark.parametrize("name", CASES)
def test_values_and_two_derivatives(on_cpu, name):
    for pair in zip(*(derivatives(CASES[name], t) for t in ("float32", "float64")), strict=True):
        assert_close(*pair)


def test_a_residual_sum_and_its_relu_merge(on_cpu):
    def block(merged):
        def run(x, dtype):
            y = tensor(wave(*SHAPE), dtype)
            return L.elementwise_add(x, y, act="relu") if merged else L.relu(x + y), [y], []

        return derivatives(run, "float32")

    for pair in zip(block(True), block(False), strict=True):
        np.testing.assert_array_equal(*pair)


def test_a_merged_batch_norm_keeps_only_its_input(idle_device):
    x, layer = tensor(normal(*SHAPE)), BatchNorm(8, "relu")
    with idle_device.counting() as counts:
        y = layer(x)
        loss, result = L.reduce_sum(y), weakref.ref(y._data)
        ((junction, _, _),) = y._node.edges
        inputs = [t._node for t in (x, *layer.parameters()[:2])]
        assert [edge[0] for edge in junction.edges] == inputs
        del y
        assert result() is None
        loss.backward()
    assert counts.kernels["batch_norm"] == 4
    layer.eval()
    with idle_device.counting() as counts:
        layer(x)
    assert counts.kernels == {"batch_norm": 1}


@pytest.mark.parametrize("activation", [L.gelu, L.softplus, L.elu])
def test_a_formula_of_many_steps_and_its_gradient_are_a_launch_each(idle_device, activation):
    x, seed = tensor(normal(*SHAPE)), gg.to_variable(normal(*SHAPE))
    with idle_device.counting() as counts:
        gg.fluid.dygraph.grad(activation(x), x, seed)
    assert counts.kernels == {"elementwise": 2}


@pytest.mark.parametrize("activation", [L.leaky_relu, L.hard_shrink, L.hard_sigmoid])
def test_no_second_gradient_reaches_an_operand_that_is_only_compared(on_cpu, activation):
    x, seed = tensor(normal(*SHAPE)), tensor(normal(*SHAPE))
    (first,) = grad(activation(x), x, seed, create_graph=True)
    of_x, of_seed = grad(first, [x, seed], allow_unused=True)
    assert of_x is None
    assert_close(of_seed.numpy() * seed.numpy(), first.numpy())


@pytest.mark.parametrize("loss", [lambda x, y: L.huber_loss(x, y, 1.0), L.smooth_l1])
def test_an_infinite_miss_has_the_slope_of_the_linear_part(place, loss):
    x = tensor(np.float32([[np.inf], [-np.inf], [0.5]]))
    assert grad(loss(x, L.zeros_like(x)), x)[0].numpy().ravel().tolist() == [1, -1, 0.5]


def test_gradients_use_the_values_of_the_forward_pass(on_cpu):
    def gradient(change):
        values, layer = normal(*SHAPE), BatchNorm(8, "relu", use_global_stats=True)
        x = gg.to_variable(values)
        x.stop_gradient = False
        y = layer(x)
        if change:
            values[...] = -1
            for parameter in layer.parameters():
                parameter.set_value(np.full(8, 9, "float32"))
        y.backward()
        return x.gradient().tolist(), layer.weight.gradient().tolist()

    assert gradient(True) == gradient(False)


def attention(net, x):
    return L.log_softmax(L.softmax(net.norm(net.batch(x))))


def test_a_trace_shows_paddles_operators_and_compile_takes_the_row_kernels(idle_device):
    net, x = Net(attention, norm=LayerNorm(4), batch=BatchNorm(8, "relu")), tensor(normal(*SHAPE))
    net.eval()
    types = op_types(gg.trace(net, [x])[1])
    assert types == ["batch_norm", "relu", "layer_norm", "softmax", "softmax", "log"]
    compiled = gg.compile(net)
    compiled(x)
    with idle_device.counting() as counts:
        compiled(x)
    assert (counts.kernels["layer_norm"], counts.kernels["softmax"]) == (1, 2)
    assert not counts.kernels["batch_norm"] + counts.kernels["reduce"]


@pytest.mark.parametrize("label", [4, -1, 2**32])
def test_a_label_out_of_range(place, label):
    labels = gg.to_variable(np.array([[0], [label], [-100]]))
    with pytest.raises(OutOfRangeError, match=rf"entropy: Label .*\[0, 4\), but holds {label}"):
        L.softmax_with_cross_entropy(tensor(normal(3, 4)), labels).numpy()


def test_bad_input_is_explained(on_cpu):
    x = tensor(normal(*SHAPE))
    with pytest.raises(ShapeError, match=r"batch_norm: .*change num_channels"):
        BatchNorm(7, "relu")(x)
    with pytest.raises(DTypeError, match="layer_norm"):
        LayerNorm(4, dtype="float64")(x)
    with pytest.raises(ShapeError, match="softmax_with_cross_entropy: Label"):
        L.softmax_with_cross_entropy(x, gg.to_variable(np.zeros((3, 1), "int64")))
