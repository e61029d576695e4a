"""The eager shortcuts give what Paddle's separate operators give."""

import math
import operator

import numpy as np
import pytest

from gpugraph import fluid
from gpugraph.fluid import layers as L
from gpugraph.fluid.dygraph import Conv2D, Linear
from gpugraph.ops import checks, methods
from gpugraph.ops.nn import fused_layers
from tests.support import as_trained, assert_close, normal, variable

LAYERS = {
    "dense": (lambda act: Linear(5, 3, act=act), (2, 4, 5)),
    "convolution": (lambda act: Conv2D(4, 6, 3, 2, 1, groups=2, act=act), (2, 4, 5, 6)),
}


def two_derivatives(layer, shape):
    x = variable(3 * normal(*shape))
    y = layer(x)
    first = fluid.dygraph.grad(y * y, [x, layer.weight, layer.bias], create_graph=True)
    L.sums([L.reduce_sum(g * g) for g in first]).backward()
    return [t.numpy() for t in (y, *first)] + [t.gradient() for t in (x, *layer.parameters())]


@pytest.mark.parametrize("act", [None, "relu", "relu6", "sigmoid", "tanh"])
@pytest.mark.parametrize("kind", LAYERS)
def test_products_with_bias_and_activation(place, monkeypatch, kind, act):
    make, shape = LAYERS[kind]
    layer = as_trained(make(act))
    assert fused_layers.dense(variable(np.ones((1, 1))), variable([[1]]), None, act) is not None
    fused = two_derivatives(layer, shape)
    monkeypatch.setattr(fused_layers, "_plain", lambda *arguments: False)
    for actual, expected in zip(fused, two_derivatives(layer, shape), strict=True):
        assert_close(actual, expected)


def test_float32_arithmetic_takes_its_shortcut_on_every_place(place, monkeypatch):
    x = variable(normal(3))
    monkeypatch.setattr(checks, "numbers", lambda *_: pytest.fail("an operator ran"))
    assert_close(((x + x) * 2 - 0.5).numpy(), 4 * x.numpy() - 0.5)


@pytest.mark.parametrize("number", [0, 1, -3, 0.1, 1e30, 2**70, math.inf, math.nan])
@pytest.mark.parametrize("symbol", [operator.add, operator.sub, operator.mul, operator.truediv])
def test_arithmetic_with_a_number(place, monkeypatch, symbol, number):
    def results():
        x = variable([0, -0.0, 0.3, -7, math.inf])
        y = symbol(x, number)
        y.backward()
        return y.numpy(), x.gradient(), np.signbit(y.numpy()) & (y.numpy() == 0)

    direct = results()
    monkeypatch.setattr(methods, "listeners", [None])
    np.testing.assert_array_equal(direct, results())
