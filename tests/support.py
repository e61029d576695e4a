"""Small tools that many tests share."""

import numpy as np

import gpugraph as gg
from gpugraph.fluid.dygraph import BatchNorm


def normal(*shape, seed=0, dtype="float32"):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def variable(values, dtype="float32"):
    """A tensor that gradients flow to."""
    tensor = gg.to_variable(np.array(values, dtype))
    tensor.stop_gradient = False
    return tensor


def assert_close(actual, expected, tolerance=1e-5):
    """Within `tolerance` of the largest expected magnitude."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)].astype(np.float64)).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


class Net(gg.Layer):
    """A layer made of `forward(net, *inputs)` and named parts."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def as_trained(layer, seed=0):
    """Put `layer` in eval, with biases and statistics that are far from their first values."""
    numbers = np.random.default_rng(seed)
    for sublayer in (layer, *layer.sublayers()):
        for name, parameter in sublayer.named_parameters(include_sublayers=False):
            if isinstance(sublayer, BatchNorm) or name == "bias":
                low = 0.5 if name in ("weight", "_variance") else -1
                values = numbers.uniform(low, 1.5, parameter.shape)
                parameter.set_value(values.astype(parameter.numpy().dtype))
    layer.eval()
    return layer


def op_types(program):
    return [op.type for op in program.global_block().ops]
