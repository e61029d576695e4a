"""`amp_guard`, and the precision of unedited programs."""

import subprocess
import sys
import threading
from contextlib import nullcontext

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.core.modes import state
from gpugraph.errors import ArgumentError
from gpugraph.fluid import dygraph, optimizer
from gpugraph.fluid import layers as L
from gpugraph.fluid.dygraph import BatchNorm, Conv2D, LayerNorm, Linear, Pool2D, Sequential
from gpugraph.fluid.dygraph.amp import AutomaticPrecision, amp_guard
from tests.backends.cuda.formats import rounded
from tests.examples import harness
from tests.support import Net, assert_close, normal, op_types, variable

NAMES = {"float16": "FP16", "bfloat16": "BF16"}
both = pytest.mark.parametrize("dtype", NAMES)


@pytest.fixture
def kernels(idle_device, monkeypatch):
    """The kernels that are launched."""
    launched = []
    monkeypatch.setattr(idle_device, "launch", lambda kernel, *_: launched.append(kernel))
    return launched


def tensor(*shape):
    return gg.to_variable(normal(*shape))


def small_network():
    return Sequential(
        Conv2D(8, 8, 3, padding=1, bias_attr=False),
        BatchNorm(8, "relu"),
        Net(lambda net, x: L.elementwise_add(x, net.conv(x), act="relu"), conv=Conv2D(8, 8, 1)),
        Pool2D(2, "max", 2),
        Net(lambda net, x: L.reshape(x, [0, -1])),
        LayerNorm(32),
        Linear(32, 8, act="tanh"),
    )


@both
def test_the_dtype_of_each_kind_of_operator(idle_device, dtype):
    x, half, linear = tensor(4, 8), NAMES[dtype], Linear(8, 8)
    with amp_guard(dtype=dtype):
        y = linear(x)
        low = [y, L.matmul(x, linear.weight), y + linear.bias, L.relu(y * y + 1), L.concat([y, y])]
        full = [x + x, x + y, L.concat([x, y]), L.softmax(y), L.reduce_sum(y), L.exp(y), 1 / y]
        full += [L.log_softmax(y), L.mse_loss(y, y), Linear(8, 8, act="sigmoid")(y)]
        assert (y * -1e9).dtype.name == ("FP32" if dtype == "float16" else half)
        assert L.fc(y, 3).dtype.name == half
        with amp_guard(False):
            full += [linear(y), L.relu(y)]
        wide = gg.to_variable(np.ones((2, 2)))
        assert L.matmul(wide, wide).dtype.name == "FP64"
    assert {each.dtype.name for each in low} == {half}
    assert {each.dtype.name for each in (*full, linear(x))} == {"FP32"}
    assert state.amp is None


def test_the_lists_move_operators_on_the_merged_paths_too(idle_device):
    x, images, linear, norm = tensor(4, 8), tensor(2, 8, 4, 4), Linear(8, 8), BatchNorm(8, "relu")
    with amp_guard(custom_black_list=["matmul_v2", "batch_norm", "relu"]):
        y = Conv2D(8, 8, 1)(images)
        found = y, linear(x), norm(y), L.elementwise_add(y, y, act="relu")
    assert [each.dtype.name for each in found] == ["FP16", "FP32", "FP32", "FP32"]
    with amp_guard(custom_white_list=["elementwise_add", "softmax", "exp", "batch_norm"]):
        found = x + x, L.softmax(x), L.exp(x), norm(images)
    assert {each.dtype.name for each in found} == {"FP16"}
    assert norm._mean.dtype.name == "FP32"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dtype": "float32"}, "'float16' or 'bfloat16'"),
        ({"level": "O3"}, "level"),
        ({"custom_white_list": ["exp"], "custom_black_list": {"exp"}}, "both lists have exp"),
    ],
)
def test_bad_arguments(on_cpu, arguments, message):
    with pytest.raises(ArgumentError, match=message), amp_guard(**arguments):
        pass


def test_a_misspelt_operator_is_reported(on_cpu):
    with pytest.warns(UserWarning, match="'sofmax'") as caught, amp_guard(True, ["sofmax"]):
        pass
    assert caught[0].filename == __file__


@both
def test_a_place_that_gains_nothing_computes_in_float32(idle_device, dtype):
    with amp_guard(dtype=dtype), gg.guard(gg.CPUPlace()):
        assert state.amp is None
        with amp_guard(dtype=dtype):
            assert state.amp is None
    idle_device.capability = 75
    with amp_guard(dtype=dtype):
        assert state.amp is None


def test_the_guard_belongs_to_its_thread(idle_device):
    found = []

    def work():
        with gg.guard(gg.CUDAPlace(0)):
            found.append(Linear(8, 8)(tensor(4, 8)).dtype.name)

    with amp_guard():
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert found == ["FP32"]


@both
def test_every_product_is_on_tensor_cores_and_activations_keep_16_bits(kernels, dtype):
    model, x = small_network(), variable(normal(2, 8, 4, 4))
    kernels.clear()
    with amp_guard(dtype=dtype):
        L.mean(model(x)).backward()
    half = x.astype(dtype)._dtype
    products = [k for k in kernels if k.family in ("conv", "matmul")]
    assert len(products) == 9
    assert all("tensor_gemm.cuh" in k.source and k.settings["Value"] == half for k in products)
    for family in "batch_norm", "layer_norm", "pool":
        assert {k.settings["Value"] for k in kernels if k.family == family} == {half}
    assert {p._grad_ivar().dtype.name for p in model.parameters() if p.trainable} == {"FP32"}


@both
def test_gradients_follow_float64(emulated_device, dtype):
    def gradients(model, x):
        L.reduce_sum(model(x) * gg.to_variable(normal(2, 8, seed=1).astype(x._dtype))).backward()
        return np.concatenate([p.gradient().ravel() for p in model.parameters() if p.trainable])

    model = small_network()
    with amp_guard(dtype=dtype):
        found = gradients(model, tensor(2, 8, 4, 4))
    with gg.guard(gg.CPUPlace()):
        exact = small_network()
        for own, given in zip(exact.parameters(), model.parameters(), strict=True):
            own._data = given.numpy().astype(np.float64)
        expected = gradients(exact, gg.to_variable(np.float64(normal(2, 8, 4, 4))))
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    assert 1e-5 < error < (0.01 if dtype == "float16" else 0.08)


@pytest.mark.slow
@both
def test_a_compiled_step_replays_what_runs_eagerly(emulated_device, dtype):
    def train(compiled):
        gg.seed(0)
        model, x = small_network(), tensor(2, 8, 4, 4)
        momentum = optimizer.Momentum(0.01, 0.9, model.parameters())

        def step(x):
            loss = L.mean(L.square(model(x) - 1))
            loss.backward()
            momentum.minimize(loss)
            return loss

        if compiled:
            step = gg.compile_step(step, dtype=dtype)
        with nullcontext() if compiled else AutomaticPrecision(dtype).active():
            losses = [float(step(x)) for _ in range(4)]
            with emulated_device.counting() as counts:
                losses.append(float(step(x)))
        assert counts.graph_launches == compiled
        return losses

    losses = train(True)
    assert losses[-1] < 0.9 * losses[0]
    assert_close(losses, train(False), 0.01)


def test_a_compiled_step_casts_a_weight_once_too(emulated_device):
    linear, x = Linear(8, 8, bias_attr=False), L.ones([4, 8], "float16")
    step = gg.compile_step(lambda x: linear(linear(linear(x))), dtype="float16")
    with dygraph.no_grad():
        step(x), step(x)
        with emulated_device.counting() as counts:
            step(x)
    assert counts.graph_launches == 1
    assert counts.kernels["matmul"] == 3
    # The others copy the argument and the result.
    assert counts.kernels["elementwise"] <= 3


def test_grad_takes_a_float32_seed(idle_device):
    x = variable(normal(4, 8))
    with amp_guard():
        (slope,) = dygraph.grad(Linear(8, 8)(x), x, tensor(4, 8), create_graph=True)
    assert (slope.dtype.name, slope.stop_gradient) == ("FP32", False)


def test_a_weight_is_cast_once_for_each_value_and_its_gradient_summed_in_float32(
    emulated_device, monkeypatch
):
    linear, x, casts = Linear(8, 8, bias_attr=False), L.ones([1, 8], "bfloat16"), []
    cast = gg.primitives.cast
    monkeypatch.setattr(
        gg.primitives, "cast", lambda y, dtype: casts.append(y._data) or cast(y, dtype)
    )
    for _ in range(2):
        with amp_guard(dtype="bfloat16"):
            outputs = [linear(x) for _ in range(300)]
            L.reduce_sum(L.concat(outputs)).backward()
        assert sum(array is linear.weight._data for array in casts) == 1
        assert_close(outputs[0].numpy()[0], rounded(linear.weight.numpy(), 8).sum(0), 2**-8)
        # A sum in bfloat16 would stop at 256.
        np.testing.assert_array_equal(linear.weight.gradient(), np.full((8, 8), 300))
        linear.weight.set_value(normal(8, 8))


def test_recurrent_operators_keep_their_state_in_float32(kernels):
    x, first, gates, unit = tensor(3, 2, 8), tensor(1, 2, 8), tensor(2, 24), dygraph.GRUUnit(24)
    with amp_guard():
        outputs = *L.lstm(x, first, first, 3, 8, 1), *unit(gates, first[0])
    assert {out.dtype.name for out in outputs} == {"FP32"}
    assert [k.settings["Value"] for k in kernels if k.family == "matmul"] == [np.float16] * 6


@both
def test_16_bit_results_go_into_float32_state(emulated_device, dtype):
    held, plain, linear = Linear(8, 8).weight, tensor(8, 8), Linear(8, 8)
    with amp_guard(dtype=dtype):
        y = linear(tensor(8, 8))
        linear.weight.set_value(y)
        L.assign(y, held)
        L.assign(y, plain)
        assert L.assign(y, L.create_tensor(y.dtype)).dtype == y.dtype
    for each in linear.weight, held, plain:
        assert each.dtype.name == "FP32"
        np.testing.assert_array_equal(each.numpy(), y.numpy())


def test_programs_stay_float32(emulated_device):
    linear, x = Linear(8, 8, act="relu"), tensor(4, 8).astype("bfloat16")
    expected = linear(x.astype("float32")).numpy()
    with amp_guard(dtype="bfloat16"):
        out, program = gg.trace(linear, [x])
        results = out, program(x), gg.compile(program)(x), gg.compile(linear)(x)
    assert "cast" not in op_types(program)
    for each in results:
        assert each.dtype.name == "FP32"
        assert_close(each.numpy(), expected)


SCRIPT = """
import subprocess, sys, threading
import numpy as np
import paddle.fluid as fluid
from gpugraph.backends import precision

def report():
    y = fluid.dygraph.Linear(8, 8)(fluid.dygraph.to_variable(np.ones((4, 8), "float32")))
    print(y.dtype.name, y.numpy().dtype, precision.switches.tf32, flush=True)

with fluid.dygraph.guard():
    report()
    thread = threading.Thread(target=report)
    thread.start()
    thread.join()
if len(sys.argv) == 1:
    subprocess.check_call([sys.executable, __file__, "child"])
"""


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("run --place cuda --precision bfloat16", "BF16 float32 False"),
        ("launch -n 1 --place cpu --precision tf32", "FP32 float32 True"),
    ],
)
def test_an_unedited_script_with_its_threads_and_children(cuda, tmp_path, command, line):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    words = [sys.executable, "-m", "gpugraph", *command.split(), script]
    assert subprocess.check_output(words, text=True).splitlines() == [line] * 4


SIZES = {
    "classifier": "--images 80 --batch-size 8 --image-size 8 --width 4 --steps 40",
    "language_model": "--steps 40 --batch-size 4 --length 5 --width 8 --dropout 0",
    "transformer": "--steps 40 --batch-size 4 --length 4 --width 8 --heads 2 --layers 1 "
    "--warmup 20 --beams 2",
    "gan": "--steps 20 --batch-size 16 --width 16",
}
#: Put before an example, it trains that in float16 as a user's edits would.
IN_FLOAT16 = """
import runpy, sys
import paddle.fluid as fluid
from gpugraph.fluid.dygraph.amp import AutomaticPrecision
from contextlib import contextmanager

guard = fluid.dygraph.guard

@contextmanager
def mixed(place=None):
    with guard(place), AutomaticPrecision("float16").active():
        yield

fluid.dygraph.guard = mixed
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.slow
@both
@pytest.mark.parametrize("name", SIZES)
def test_the_examples_converge(cuda, tmp_path, name, dtype):
    python = harness.gpugraph("cuda:0")
    if dtype == "bfloat16":
        python += ["--precision", dtype]
    else:
        (wrapper := tmp_path / "wrapper.py").write_text(IN_FLOAT16)
        python.append(wrapper)
    arguments = SIZES[name]
    exact, _ = harness.run(harness.gpugraph("cpu"), name, arguments, tmp_path)
    losses, _ = harness.run(python, name, arguments, tmp_path)
    own_fall, fall = (np.mean(each[:8]) - np.mean(each[-8:]) for each in (losses, exact))
    assert own_fall > 0.85 * fall > 0.1
    assert 1e-6 < np.abs(np.subtract(losses, exact)).mean() < 0.1 * fall
