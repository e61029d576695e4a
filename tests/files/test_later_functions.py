"""Functions of Paddle 2 that importers spell out, against NumPy, and what they refuse.

test_exported_api.py compares many more with Paddle itself.
"""

import math

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.errors import OutOfRangeError, UnsupportedOperatorError
from gpugraph.formats.paddle import importers
from gpugraph.graph.program import Op
from tests.files.test_importers import built, described, op
from tests.support import assert_close, normal

LATER = {"version": 2006002}


def applied(type, inputs, slot="Out", **attrs):
    step = Op(type, {name: [name] for name in inputs}, {slot: ["y"]}, attrs)
    return built(step, feeds=inputs, **LATER)(inputs).numpy()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("float64", 1e-11)])
def test_special_functions(place, dtype, tolerance):
    x = np.array([1e-20, 1e-5, 0.3, 0.5, 0.99, 0.9999, 1 - 1e-7], dtype)
    wide = np.array([-30.3, -2.5, -1e-9, 1e-9, 0.3, 3.7, 1e4, 1e30], dtype)
    for type, given, function in [
        ("asinh", wide, math.asinh),
        ("acosh", 1 + abs(wide), math.acosh),
        ("atanh", -x, math.atanh),
        ("lgamma", wide, math.lgamma),
    ]:
        expected = [function(value) for value in given.tolist()]
        np.testing.assert_allclose(applied(type, {"X": given}), expected, tolerance, err_msg=type)
    roots = applied("erfinv", {"X": x}).tolist()
    np.testing.assert_allclose([math.erf(y) for y in roots], x, tolerance)
    np.testing.assert_allclose([math.erfc(y) for y in roots], 1 - x.astype(float), 1e4 * tolerance)


@pytest.mark.parametrize("dtype", ["int64", "int32", "uint8"])
@pytest.mark.parametrize("how", ["and", "or", "xor"])
def test_bits(place, dtype, how):
    most = np.iinfo(dtype)
    x = np.array([most.min, most.min + 1, most.max, most.max // 3, 0, 1, 6], dtype)
    expected = getattr(np, f"bitwise_{how}")(x[:, None], x)
    actual = applied(f"bitwise_{how}", {"X": x[:, None], "Y": x})
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_layers_that_only_paddle_1_or_a_gpu_exports(place):
    x, rows, scale = normal(2, 3, 2, 2), normal(2, 5), abs(normal(3, seed=1))
    corners = np.broadcast_to(np.int32([[0, 2], [8, 10]]), x.shape)
    pool = {"ksize": [2, 2], "strides": [2, 2], "paddings": [0, 0]}
    spread = np.kron(x, np.float32([[1, 0], [0, 0]]))
    assert_close(applied("unpool", {"X": x, "Indices": corners}, **pool), spread)

    inputs = {"X": x, **dict.fromkeys(("Scale", "Bias", "Mean", "Variance"), scale)}
    each = scale[:, None, None]
    normed = (x - each) / np.sqrt(each + 1e-5) * each + each
    out = applied("inplace_abn", inputs, "Y", is_test=True, activation="leaky_relu", alpha=0.2)
    assert_close(out, np.maximum(normed, 0.2 * normed))

    out = applied("root_mean_square_norm", {"X": rows, "Scale": rows[0]}, "Y", epsilon=0.5)
    assert_close(out, rows / np.sqrt((rows**2).mean(1, keepdims=True) + 0.5) * rows[0])
    for type, expected in (("sum", 2 * rows[:, 2:4]), ("concat", np.tile(rows[:, 2:4], 2))):
        program = built(op(f"partial_{type}", "x x", start_index=-3, length=2), feeds={"x": rows})
        assert_close(program(rows).numpy(), expected)


def test_a_position_outside_its_axis_is_not_put_into_the_next_row(on_cpu):
    inputs = {"Input": normal(2, 3), "Index": np.array([[3], [0]]), "Value": normal(2, 1)}
    with pytest.raises(OutOfRangeError):
        applied("put_along_axis", inputs, "Result", Axis=1)


@pytest.mark.parametrize("replacement", [False, True])
def test_draws_follow_their_weights(place, replacement):
    weights = np.tile(np.float32([1, 0, 3, 4]), (8000, 1))
    drawn = applied("multinomial", {"X": weights}, replacement=replacement)
    np.testing.assert_allclose(np.bincount(drawn[:, 0]) / 8000, weights[0] / 8, atol=0.03)
    heads = applied("bernoulli", {"X": weights / 4})
    np.testing.assert_allclose(heads.mean(0), weights[0] / 4, atol=0.03)


def transform(type, inputs, out, **attrs):
    return op(type, inputs, out, **{"axes": [1, 2], "normalization": "backward", **attrs})


@pytest.mark.parametrize("width", [6, 7])
def test_fourier_transforms(place, width):
    x = normal(2, 5, width)
    program = built(
        transform("fft_r2c", "x", "spectrum", forward=True, onesided=True),
        op("elementwise_mul", {"X": "spectrum", "Y": "spectrum"}, "square"),
        transform("fft_c2r", "square", "y", forward=False, last_dim_size=width),
        op("abs", "spectrum", "size"),
        feeds={"x": x},
        fetches=["y", "size"],
        **LATER,
    )
    spectrum = np.fft.rfft2(x.astype("float64"))
    for run in (program, gg.compile(program)):
        y, size = run(x)
        assert_close(y.numpy(), np.fft.irfft2(spectrum**2, (5, width)).astype("float32"))
        assert_close(size.numpy(), abs(spectrum).astype("float32"))


def test_an_imaginary_part_is_never_dropped():
    pair = op("complex", {"X": "x", "Y": "x"}, "z")
    with pytest.raises(UnsupportedOperatorError, match=r"tanh \(.* not for complex numbers"):
        built(pair, op("tanh", "z"), **LATER)
    with pytest.raises(UnsupportedOperatorError, match=r"paddle\.as_real"):
        built(pair, fetches=["z"], **LATER)


def test_cudnn_lstm_takes_its_weights_from_one_vector(place):
    x, first = normal(4, 2, 3), normal(2, 2, 5, seed=1)
    flat = normal(2 * 20 * (3 + 5 + 2), seed=2) / 2
    inputs = {"Input": ["x"], "InitH": ["first"], "InitC": ["first"], "W": ["w"], "Cache": ["raw"]}
    sizes = {"input_size": 3, "hidden_size": 5, "num_layers": 1, "max_len": 9, "seed": -1}
    outputs = {"Out": ["y"], "last_h": ["h"], "last_c": ["c"]}
    step = Op("cudnn_lstm", inputs, outputs, {**sizes, "is_bidirec": True, "is_test": True})
    program = built(step, feeds={"x": x, "first": first}, weights={"w": flat}, fetches="yhc")
    out, hidden, memory = (y.numpy() for y in program(x, first))
    matrices, biases = flat[:320].reshape(2, 160), flat[320:].reshape(2, 2, 20).sum(1)
    for side, times in enumerate([range(4), range(3, -1, -1)]):
        fed, carried = matrices[side, :60].reshape(20, 3), matrices[side, 60:].reshape(20, 5)
        h = c = first[side]
        for t in times:
            i, f, new, o = np.split(x[t] @ fed.T + h @ carried.T + biases[side], 4, 1)
            c = c / (1 + np.exp(-f)) + np.tanh(new) / (1 + np.exp(-i))
            h = np.tanh(c) / (1 + np.exp(-o))
            assert_close(out[t, :, 5 * side : 5 * side + 5], h)
        assert_close(np.stack([hidden[side], memory[side]]), np.stack([h, c]))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (op("viterbi_decode", {"Input": "x", "Transition": "x"}), "only with a tensor as Length"),
        (op("relu", "x x"), "gives it 2 tensors as X, where it takes one"),
        (op("py_func", "x"), "it calls Python code"),
        (op("c_allreduce_sum", "x"), "between processes"),
        (op("fused_feedforward", "x"), "export the model with plain layers"),
        (op("eigh", "x"), "paddle.linalg.eigh"),
    ],
)
def test_a_refusal_is_in_the_users_terms(step, message):
    (found,) = importers.unsupported(described(step))
    assert found.startswith(f"{step.type} (")
    assert message in found
