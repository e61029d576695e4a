"""What `compile` stores in float16 must fit there, or the call fails."""

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.backends.cuda.backend import CudaBackend
from gpugraph.backends.cuda.emulator.device import EmulatedDevice
from gpugraph.backends.cuda.products import tensor_tiling, tiling
from gpugraph.errors import OutOfRangeError
from gpugraph.fluid import layers
from gpugraph.fluid.dygraph import Conv2D, Conv2DTranspose, Linear
from tests.support import Net, assert_close

pytestmark = pytest.mark.usefixtures("emulated_device")


def filled(layer, value):
    layer.weight.set_value(np.full(layer.weight.shape, value, layer.weight.numpy().dtype))
    return layer


def dense(value, inputs=16, **options):
    return filled(Linear(inputs, 16, bias_attr=False, **options), value)


def then_read(forward, **parts):
    """A product after `forward`, so that its result is stored in float16."""
    return Net(lambda net, x: net.last(forward(net, x)), last=dense(2**-10), **parts)


def through(layer):
    return then_read(lambda net, x: net.f(x), f=layer)


def scaled(net, x):
    y = net.f(x)
    return y * y


IMAGE = (1, 8, 4, 16)
#: A model, the shape of its input, a value that fits and one that overflows, and the culprit.
CASES = {
    "input": (lambda: dense(1), (4, 16), 65519, -65520, "an input of matmul"),
    "product": (lambda: through(dense(1)), (4, 16), 4094, -4096, "the result of matmul"),
    "chain": (lambda: then_read(scaled, f=dense(1)), (4, 16), 15, 16, "result of elementwise_mul"),
    "convolution": (lambda: through(filled(Conv2D(8, 8, 1), 1)), IMAGE, 8e3, 9e3, "of conv2d"),
    "depthwise": (
        lambda: through(filled(Conv2D(8, 8, 3, 1, 1, groups=8), 1)),
        *(IMAGE, 7e3, 8e3, "the result of conv2d"),
    ),
    "transposed": (
        lambda: through(filled(Conv2DTranspose(8, 8, 1, bias_attr=False), 1)),
        *(IMAGE, 8e3, 9e3, "the result of conv2d_transpose"),
    ),
    "transposed depthwise": (
        lambda: through(filled(Conv2DTranspose(8, 8, 2, stride=2, groups=8, bias_attr=False), 2)),
        *((1, 8, 2, 8), 3e4, 4e4, "the result of conv2d_transpose"),
    ),
}


def check(net, shape, fits, overflows, culprit):
    fast, good = gg.compile(net, "float16"), np.full(shape, fits, "float32")
    expected = net(gg.to_variable(good)).numpy()
    for _ in range(2):  # while planning, and in a replay
        with pytest.raises(OutOfRangeError, match=f"{culprit} overflows float16.*bfloat16"):
            fast(np.full(shape, overflows, "float32")).numpy()
        assert_close(fast(good), expected, 2**-10)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (i > 2)) for i, x in enumerate(CASES)]
)
def test_an_overflow_names_its_operator_and_the_model_lives_on(name):
    build, *case = CASES[name]
    check(build(), *case)


@pytest.mark.slow
@pytest.mark.parametrize("splits", [2, tiling.FEW_SPLITS + 1])
def test_a_split_product_overflows_as_its_parts_are_added(monkeypatch, splits):
    ranked, depth = tensor_tiling.ranked, 128 * splits
    monkeypatch.setattr(tensor_tiling, "ranked", lambda *x: [ranked(*x)[0]._replace(splits=splits)])
    monkeypatch.setattr(gg.CUDAPlace(0), "_backend", CudaBackend(EmulatedDevice(0)))
    monkeypatch.setattr(gg.CUDAPlace(0), "_kernels", {})
    check(through(dense(1, depth)), (4, depth), 6e4 // depth, 7e4 / depth, "the result of matmul")


@pytest.mark.slow
def test_an_average_overflows_if_its_sum_rounds_up():
    def forward(net, x):
        pooled = layers.pool2d(net.f(x), [1, 2**15], "avg")
        return layers.reshape(pooled, [1, 16])

    net = then_read(forward, f=filled(Conv2D(2, 2, 1, groups=2), 1))
    check(net, (1, 2, 1, 2**15 + 7), 1, 65504, "the result of pool2d")


def test_a_true_infinity_is_no_overflow():
    x = np.ones((4, 16), "float32")
    x[0, 0], x[1, 0] = np.inf, -np.inf
    result = gg.compile(through(dense(1)), "float16")(x).numpy()
    assert result[:, 0].tolist() == [np.inf, -np.inf, 0.25, 0.25]


def test_the_users_own_float16_keeps_its_infinities():
    def forward(net, x):
        return net.half(layers.cast(x, "float16")), net.full(x)

    net = Net(forward, half=dense(1, dtype="float16"), full=dense(1))
    own, full = gg.compile(net, "float16")(np.full((4, 16), 5000, "float32"))
    assert (own.numpy() == np.inf).all()
    assert (full.numpy() == 80000).all()


def test_watching_costs_no_launch_and_no_wait(emulated_device):
    fast, x = gg.compile(through(dense(1)), "float16"), gg.to_variable(np.ones((4, 16), "float32"))
    fast(x)
    with emulated_device.counting() as counts:
        fast(x)
    # Two copies, for the input and the output, and the input's cast.
    assert (counts.kernels, counts.synchronizations) == ({"elementwise": 3, "matmul": 2}, 0)
