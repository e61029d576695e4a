"""What release bf72756 wrote opens whole. The expected values are computed here, in float64."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import gpugraph as gg
from gpugraph import fluid, v2
from gpugraph.errors import ShapeError
from gpugraph.fluid import dygraph, layers
from tests.files.stored import GOLDEN, assert_same
from tests.support import assert_close, normal

FILES = GOLDEN / "bf72756"
RATES = (0.1, 0.05, 0.02)


def wave(shape, phase):
    return (1.25 + np.sin(phase + np.arange(np.prod(shape)))).reshape(shape).astype("float32")


def waves(shapes):
    return {name: wave(shapes[name], phase) for phase, name in enumerate(sorted(shapes))}


WEIGHTS = waves(
    {f"bn.{name}": (2,) for name in ("weight", "bias", "_mean", "_variance")}
    | {"conv.weight": (2, 1, 3, 3), "conv.bias": (2,), "fc.weight": (2, 3), "fc.bias": (3,)}
)
IMAGES = normal(3, 1, 5, 6)


def scores(images):
    w = {name: array.astype(float) for name, array in WEIGHTS.items()}
    windows = sliding_window_view(images[:, 0], (3, 3), (1, 2))
    y = np.einsum("nhwij,cij->nhwc", windows, w["conv.weight"][:, 0]) + w["conv.bias"]
    y = (y - w["bn._mean"]) / np.sqrt(w["bn._variance"] + 1e-5) * w["bn.weight"] + w["bn.bias"]
    return np.maximum(y, 0).mean((1, 2)) @ w["fc.weight"] + w["fc.bias"]


@pytest.mark.parametrize("name", ["net.pdparams", "net.safetensors", "net.npz"])
def test_weight_files(name):
    assert_same(gg.read_weights(FILES / name), WEIGHTS)


def test_checkpoints_keep_their_names_and_other_values():
    nested, _ = gg.load_dygraph(FILES / "nested")
    assert (list(nested), nested["epoch"]) == (["model", "epoch"], 7)
    for state in (nested["model"], *(gg.load_dygraph(FILES / name)[0] for name in ("net", "jit"))):
        assert_same(state, WEIGHTS)
        assert state.names.keys() == WEIGHTS.keys()
        assert state.names["conv.weight"] == "conv2d_0.w_0"


@pytest.mark.parametrize("name", ["classic", "modern/net", "traced", "jit", "folded"])
def test_programs(place, name):
    program = gg.load_program(FILES / name)
    for images in (IMAGES, normal(1, 1, 7, 4)):
        for run in (program, gg.compile(program), dygraph.jit.load(FILES / name)):
            assert_close(run(gg.to_variable(images)).numpy(), scores(images))
    if name != "folded":
        stored = {array.tobytes() for array in gg.read_weights(FILES / name).values()}
        assert stored == {array.tobytes() for array in WEIGHTS.values()}


@pytest.mark.parametrize("name", ["baked", "baked_modern"])
def test_a_baked_size_is_still_guarded(on_cpu, name):
    program = gg.load_program(FILES / name)
    assert (program.feed_names, program.fetch_names) == (["image"], ["scores"])
    assert_close(program(IMAGES).numpy(), scores(IMAGES))
    with pytest.raises(ShapeError):
        program(normal(3, 1, 7, 6))


def adam(slots, g, step):
    m = slots["moment1"] = 0.9 * slots.get("moment1", 0) + 0.1 * g
    v = slots["moment2"] = 0.999 * slots.get("moment2", 0) + 0.001 * g * g
    slots.update(beta1_pow_acc=[0.9 ** (step + 2)], beta2_pow_acc=[0.999 ** (step + 2)])
    rate = RATES[step] * np.sqrt(1 - 0.999 ** (step + 1)) / (1 - 0.9 ** (step + 1))
    return rate * m / (np.sqrt(v) + 1e-8)


def momentum(slots, g, step):
    slots["velocity"] = 0.9 * slots.get("velocity", 0) + g
    return RATES[step] * slots["velocity"]


def adadelta(slots, g, step):
    """Paddle 1.8's, which ignores the rate, and steps by the mean that it has just updated."""
    grad = slots["_avg_squared_grad"] = 0.95 * slots.get("_avg_squared_grad", 0) + 0.05 * g * g
    earlier = slots.get("_avg_squared_update", 0)
    change = np.sqrt((earlier + 1e-6) / (grad + 1e-6)) * g
    slots["_avg_squared_update"] = 0.95 * earlier + 0.05 * change * change
    return np.sqrt((slots["_avg_squared_update"] + 1e-6) / (grad + 1e-6)) * g


@pytest.mark.parametrize(
    ("rule", "name", "arguments"),
    [(adam, "Adam", ()), (momentum, "Momentum", (0.9,)), (adadelta, "Adadelta", ())],
)
def test_training_resumes(on_cpu, rule, name, arguments):
    x = wave((4, 2), 9) - 1
    weights = {k: v.astype(float) for k, v in waves({"weight": (2, 3), "bias": (3,)}).items()}
    slots = {key: {} for key in weights}

    def step(number):
        y = x @ weights["weight"] + weights["bias"]
        for key, gradient in {"weight": x.T @ y, "bias": y.sum(0)}.items():
            weights[key] = weights[key] - rule(slots[key], gradient, number)

    step(0)
    step(1)
    parameters, state = gg.load_dygraph(FILES / rule.__name__)
    expected = {f"{parameters.names[k]}_{s}_0": v for k in slots for s, v in slots[k].items()}
    assert state.keys() == {*expected, "LR_Scheduler", "global_step"}
    for key, array in (expected | weights).items():
        assert_close((state | parameters)[key], array, 1e-4)  # 1 - 0.999 in float32

    layer, rate = dygraph.Linear(2, 3), dygraph.PiecewiseDecay([1, 2], list(RATES), 0)
    optimizer = getattr(fluid.optimizer, name)(rate, *arguments, parameter_list=layer.parameters())
    layer.set_dict(parameters)
    optimizer.set_dict(state)
    loss = layers.reduce_sum(layers.square(layer(gg.to_variable(x)))) * 0.5
    loss.backward()
    optimizer.minimize(loss)
    step(2)
    for key, parameter in layer.state_dict().items():
        assert_close(parameter.numpy(), weights[key])


def test_v2_files(on_cpu):
    weights, x = waves({"_out.w0": (2, 3), "_out.wbias": (1, 3)}), normal(4, 2)
    for name in ("v2.tar", "v2.tar.gz", "v2.paddle"):
        assert_same(gg.read_weights(FILES / name), weights)
    assert_same(dict(v2.Parameters.from_tar(FILES / "v2.tar.gz")), weights)
    expected = np.tanh(x.astype(float) @ weights["_out.w0"] + weights["_out.wbias"])
    assert_close(v2.load_merged_model(FILES / "v2.paddle")(x).numpy(), expected)


def test_onnx():
    session = pytest.importorskip("onnxruntime").InferenceSession(FILES / "net.onnx")
    assert_close(session.run(["scores"], {"image": IMAGES})[0], scores(IMAGES))
