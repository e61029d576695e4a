"""What a plan moves into its layer norms and its products: sums of parts, casts and GELU."""

import math

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid
from gpugraph.backends import precision
from gpugraph.backends.base import Call, Epilogue
from gpugraph.backends.cuda.backend import CudaBackend
from gpugraph.backends.cuda.launch import autotune
from gpugraph.backends.cuda.ops import sum_norms
from gpugraph.backends.cuda.products import selection, tiling
from gpugraph.backends.norms import RowNorm
from gpugraph.errors import OutOfRangeError, PerformanceWarning
from gpugraph.fluid import layers
from gpugraph.fluid.dygraph import LayerNorm, Linear, Sequential
from tests.backends.cuda import stand_ins
from tests.backends.cuda.stand_ins import Bench, Library
from tests.backends.cuda.variants import FLOAT, HALF
from tests.support import Net, as_trained, assert_close, normal

# Such as the warning that a graph's replay was not trusted.
pytestmark = pytest.mark.filterwarnings("error")

WIDTH = 16


def normalised(x, scale=1.0, shift=0.0):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(
        x.var(-1, keepdims=True) + 1e-5
    ) * scale + shift


def gelu(x, approximate):
    if approximate:
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))


def check_norm_of_sum(gpu, rng, shape):
    """Whole numbers far from zero, whose sums are exact and whose squares would cancel."""
    parts, bias, residual = (rng.integers(-9, 9, shape[i:]) + 1000.0 for i in (0, 2, 1))
    scale, shift = rng.normal(size=(2, shape[2])).astype(FLOAT)
    given = [gpu.from_host(x.astype(FLOAT)) for x in (parts, bias, residual, scale, shift)]
    y, copy = gpu.empty(shape[1:], FLOAT), gpu.empty(shape[1:], HALF)
    gpu.norm_of_sum(given[0], Epilogue(*given[1:3]), RowNorm(shape[2], *given[3:], 1e-5), y, copy)
    assert_close(gpu.to_host(y), normalised(parts.sum(0) + bias + residual, scale, shift), 1e-4)
    np.testing.assert_array_equal(gpu.to_host(copy), gpu.to_host(y).astype(HALF))


@pytest.mark.parametrize("shape", [(1, 37, 44), (2, 3, 4), (7, 3, 772)], ids=str)
def test_the_kernel(gpu, rng, shape):
    check_norm_of_sum(gpu, rng, shape)


def arrays(layer):
    return [x.numpy().astype(np.float64) for x in (layer.weight, layer.bias)]


def dense(layer, x):
    weight, bias = arrays(layer)
    return x @ weight + bias


def network(forward, width=WIDTH):
    net = as_trained(
        Net(forward, first=Linear(width, width), norm=LayerNorm(width), last=Linear(width, width))
    )
    net.norm.weight.set_value(normal(width, seed=5))
    return net


def compiled(device, net, values, dtype="float32"):
    """Its results, and its kernels but for the copies in and out."""
    fast, x = gg.compile(net, dtype), gg.to_variable(values)
    fast(x)
    with device.counting() as counts:
        results = fast(x)
    results = [y.numpy() for y in (results if isinstance(results, list | tuple) else [results])]
    counts.kernels["elementwise"] -= 1 + len(results)
    return results, +counts.kernels


def block(net, x):
    y = net.norm(x + net.first(x))
    return y + net.last(y)


def expected_block(net, x):
    y = normalised(x + dense(net.first, x), *arrays(net.norm))
    return y + dense(net.last, y)


@pytest.fixture(autouse=True)
def no_contests(monkeypatch):
    monkeypatch.setattr(precision, "switches", precision.Switches(False, True))


def test_a_norm_adds_and_rounds_for_the_products_around_it(emulated_device):
    net, x = network(block), normal(2, 5, WIDTH)
    (y,), kernels = compiled(emulated_device, net, x, "float16")
    assert kernels == {"elementwise": 1, "matmul": 2, "sum_norm": 1}
    assert_close(y, expected_block(net, x), 2e-3)


@pytest.mark.parametrize(("splits", "added_apart"), [(3, 0), (tiling.FEW_SPLITS + 1, 1)])
def test_it_adds_the_parts_of_a_split(emulated_device, monkeypatch, splits, added_apart):
    choice = tiling.Choice(tiling.PLAIN_TILE, splits)
    monkeypatch.setattr(tiling, "choose", lambda *_: choice)
    net, x = network(lambda net, x: net.norm(x + net.first(x)), 132), normal(splits, 132)
    (y,), kernels = compiled(emulated_device, net, x)
    assert (kernels["sum_norm"], kernels.total()) == (1, 2 + added_apart)
    assert_close(y, normalised(x + dense(net.first, x), *arrays(net.norm)))


def test_a_sum_that_others_read_is_still_stored(emulated_device):
    def forward(net, x):
        total = x + net.first(x)
        return total + net.last(net.norm(total))

    net, x = network(forward), normal(5, WIDTH)
    (y,), kernels = compiled(emulated_device, net, x, "float16")
    assert kernels == {"elementwise": 1, "matmul": 2, "sum_norm": 1}
    total = x + dense(net.first, x)
    assert_close(y, total + dense(net.last, normalised(total, *arrays(net.norm))), 2e-3)


def test_other_products_are_left_whole(emulated_device):
    def forward(net, x):
        returned = net.last(x)
        wider = net.wide(net.first(x))
        return net.norm(layers.relu(net.first(x))), net.norm(returned), returned, wider

    net, x = network(forward), normal(2, 3, WIDTH)
    net.wide = LayerNorm([3, WIDTH], scale=False, shift=False)
    results, kernels = compiled(emulated_device, net, x)
    assert (kernels["layer_norm"], kernels["sum_norm"]) == (3, 0)
    first, last, vectors = dense(net.first, x), dense(net.last, x), arrays(net.norm)
    wider = normalised(first.reshape(2, -1)).reshape(x.shape)
    expected = normalised(first.clip(0), *vectors), normalised(last, *vectors), last, wider
    for y, values in zip(results, expected, strict=True):
        assert_close(y, values)


def test_an_overflow_of_its_copy_is_reported(emulated_device):
    net = network(block)
    net.norm.bias.set_value(np.full(WIDTH, 7e4, FLOAT))
    with pytest.raises(OutOfRangeError, match=r"an input of \w+ overflows float16"):
        gg.compile(net, "float16")(gg.to_variable(normal(5, WIDTH))).numpy()


def test_a_training_step_gives_it_weights_that_change(emulated_device):
    def losses(place, wrap, dtype):
        with gg.guard(place):
            net = Sequential(Linear(WIDTH, WIDTH, dtype=dtype), LayerNorm(WIDTH, dtype=dtype))
            for i, parameter in enumerate(net.parameters()):
                parameter.set_value(normal(*parameter.shape, seed=i).astype(dtype))
            optimizer = fluid.optimizer.SGD(0.5, net.parameters())

            def step(x):
                with gg.no_grad():
                    target = net(x * 2)
                loss = layers.mean(layers.square(net(x) - target))
                loss.backward()
                optimizer.minimize(loss)
                net.clear_gradients()
                return loss

            run, x = wrap(step), gg.to_variable(normal(5, WIDTH).astype(dtype))
            return [float(run(x)) for _ in range(4)]

    with emulated_device.counting() as counts:
        found = losses(gg.CUDAPlace(0), gg.compile_step, "float32")
    assert counts.kernels["sum_norm"]
    np.testing.assert_allclose(
        found, losses(gg.CPUPlace(), lambda step: step, "float64"), rtol=1e-4
    )


def test_the_self_check_finds_a_dropped_part(name, monkeypatch):
    plan = sum_norms._plan
    monkeypatch.setattr(sum_norms, "_plan", lambda splits, *rest: plan(min(splits, 5), *rest))
    with pytest.warns(PerformanceWarning, match="layer norm of a product's parts"):
        assert not CudaBackend(Bench(name)).offers_joined_norm(WIDTH, HALF)


def test_a_library_needs_no_launch_to_finish_it(name, monkeypatch, rng):
    monkeypatch.setattr(precision, "switches", precision.Switches(False, False))
    monkeypatch.setattr(selection, "_CANDIDATES", 1)
    for setting, value in {"_REPEATS": 1, "_SAMPLES": 1, "BUDGET": 1e6}.items():
        monkeypatch.setattr(autotune, setting, value)
    stand_ins.try_in_this_process(monkeypatch)
    gpu = CudaBackend(Bench(name, library=Library()))
    values = [rng.integers(-3, 4, shape) for shape in ((32, 40), (40, 24), 24, (32, 24))]
    a, b, *added = map(gpu.from_host, map(np.ndarray.astype, values, (HALF, HALF, FLOAT, FLOAT)))
    y = gpu.empty((32, 24), FLOAT)
    args = a, b, Epilogue(*added), RowNorm(24, None, None, 1e-5)
    replay = gpu.plan([Call("matmul_layer_norm", args, [y, None])])
    gpu.fill(np.nan, out=y)
    replay()
    assert [command.family for command in replay.recording.commands] == ["cuBLASLt", "sum_norm"]
    assert_close(gpu.to_host(y), normalised(values[0] @ values[1] + values[2] + values[3]))


@pytest.mark.parametrize(("approximate", "splits"), [(False, 1), (True, 1), (False, 2)])
def test_gelu_finishes_a_product(emulated_device, monkeypatch, approximate, splits):
    monkeypatch.setattr(tiling, "choose", lambda *_: tiling.Choice(tiling.PLAIN_TILE, splits))
    net = network(lambda net, x: layers.gelu(net.first(x), approximate))
    x = 3 * normal(2, 20 + splits, WIDTH)
    (y,), kernels = compiled(emulated_device, net, x)
    assert (kernels["matmul"], kernels.total()) == (1, splits)
    assert_close(y, gelu(dense(net.first, x), approximate), 1e-6)


def test_an_overflow_after_gelu_is_reported(emulated_device):
    net = network(lambda net, x: net.last(layers.gelu(net.first(x))))
    x = normal(5, WIDTH)
    net.first.bias.set_value(np.full(WIDTH, -7e4, FLOAT))  # only what is stored must fit
    (y,), kernels = compiled(emulated_device, net, x, "float16")
    assert kernels == {"elementwise": 1, "matmul": 2}
    assert_close(y, dense(net.last, 0 * x))
    net.first.bias.set_value(np.full(WIDTH, 7e4, FLOAT))
    with pytest.raises(OutOfRangeError, match="overflows float16"):
        gg.compile(net, "float16")(gg.to_variable(x)).numpy()
