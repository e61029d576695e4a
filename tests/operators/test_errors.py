"""Bad input gets one short message with the operator, the argument, both values and the cure."""

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import errors, fluid
from gpugraph.fluid import layers
from gpugraph.fluid.dygraph import BatchNorm, Conv2D, Conv2DTranspose, Embedding, LayerNorm, Linear
from tests.support import Net


def ones(*shape, dtype="float32"):
    return gg.to_variable(np.ones(shape, dtype))


def ids(*values):
    return gg.to_variable(np.array(values, np.int64))


CASES = [
    (
        lambda: Linear(3, 2)(ones(1, 3, dtype="float64")),
        errors.DTypeError,
        r"matmul: X is float64, expected float32 like Y; NumPy makes float64 .*astype\('float32'\)",
    ),
    (
        lambda: ones(2, dtype="float64") + ones(2),
        errors.DTypeError,
        "elementwise_add: X is float64, expected float32",
    ),
    (
        lambda: Conv2D(3, 2, 1, dtype="float64")(ones(1, 3, 2, 2)),
        errors.DTypeError,
        "conv2d: Input is float32, expected float64",
    ),
    (
        lambda: BatchNorm(3)(ones(2, 3, dtype="float64")),
        errors.DTypeError,
        "batch_norm: X is float64, expected float32",
    ),
    (lambda: layers.relu(ids(1)), errors.DTypeError, "relu: X is int64, expected a float"),
    (lambda: ids(1) * 0.5, errors.DTypeError, r"\* on a tensor of int64 and 0.5"),
    (lambda: ids(1) * ones(1), errors.DTypeError, "X is int64, expected float32 like Y"),
    (lambda: ones(1, dtype="uint8") / 255.0, errors.DTypeError, "X is uint8, expected floats"),
    (lambda: ones(1, dtype="uint8") * 300, errors.DTypeError, "uint8 and 300"),
    (lambda: ids(1) // 0, ValueError, "divide integers by zero"),
    (lambda: ones(2).backward(ones(2)), TypeError, "first argument is a BackwardStrategy"),
    (lambda: Linear(8 / 4, 2), TypeError, r"linear_0 is \[2.0, 2\], expected integers"),
    (lambda: Conv2D(3, 4, 3, padding=1.0), TypeError, "padding is 1.0"),
    (lambda: layers.argmax(ones(2), None), TypeError, "arg_max: axis is None"),
    (lambda: fluid.optimizer.SGD(0.1, Linear(1, 1)), TypeError, r"pass layer.parameters"),
    (lambda: Embedding([3, 2])(ones(2)), errors.DTypeError, "Ids is float32, expected int64"),
    (lambda: Linear(3, 2)(ones(1, 4)), errors.ShapeError, "matmul: .*4 columns, expected 3"),
    (
        lambda: Conv2D(3, 2, 1)(ones(1, 8, 8, 3)),
        errors.ShapeError,
        "conv2d: Input .* 8 channels, expected 3",
    ),
    (lambda: Conv2D(3, 2, 1)(ones(3, 8, 8)), errors.ShapeError, r"expected \[batch, channels"),
    (lambda: Conv2D(1, 1, 5)(ones(1, 1, 2, 2)), errors.ShapeError, "smaller than the window"),
    (
        lambda: Conv2DTranspose(1, 1, 3, output_size=9, stride=2)(ones(1, 1, 3, 3)),
        errors.ShapeError,
        r"output_size is \[9, 9\], expected \[7, 7\] to \[8, 8\]",
    ),
    (lambda: BatchNorm(3)(ones(2, 4)), errors.ShapeError, "batch_norm: .*4 channels"),
    (lambda: LayerNorm(3)(ones(2, 4)), errors.ShapeError, r"expected it to end in \[3\]"),
    (lambda: ones(2, 3) * ones(2), errors.ShapeError, r"elementwise_mul: Y has shape \[2\]"),
    (lambda: layers.reshape(ones(6), [4, -1]), errors.ShapeError, "6 elements do not fit"),
    (lambda: layers.concat([ones(2, 3), ones(2, 4)]), errors.ShapeError, r"X\[1\] has shape"),
    (lambda: layers.split(ones(5), 2), errors.ShapeError, "does not split into 2 equal parts"),
    (lambda: layers.softmax(ones(5), axis=1), errors.ShapeError, "softmax: axis 1 is out of range"),
    (
        lambda: layers.softmax_with_cross_entropy(ones(2, 3), ids(0, 1)),
        errors.ShapeError,
        r"Label has shape \[2\], expected \[2, 1\]",
    ),
    (lambda: float(ones(2)), errors.ShapeError, "one element"),
    (lambda: ones(2)[2], IndexError, "index 2 is outside axis 0"),
    (lambda: Embedding([3, 2])(ids(3)).numpy(), IndexError, r"Ids must lie in \[0, 3\)"),
    (lambda: layers.cross_entropy(ones(1, 3), ids(-1)).numpy(), IndexError, "Label must lie in"),
    (
        lambda: layers.gather_nd(ones(2, 3), ids([0, 3])).numpy(),
        IndexError,
        "gather_nd: .*a coordinate is outside its axis",
    ),
    (
        lambda: layers.scatter_nd_add(ones(2, 3), ids([2, 0]), ones(1)).numpy(),
        IndexError,
        "scatter_nd_add: .*a coordinate is outside its axis",
    ),
    (lambda: fluid.one_hot(ids(4), 4).numpy(), IndexError, "one_hot_v2: X must lie in"),
    (lambda: layers.relu(np.ones(2)), TypeError, "relu: X must be a Tensor.*to_variable"),
    (lambda: ones(2) + np.ones(2), TypeError, "convert it with to_variable"),
    (lambda: Linear(2, 2, act="rleu"), ValueError, "act is 'rleu', expected one of"),
    (lambda: Conv2D(3, 4, 1, groups=2), ValueError, "num_channels is 3, expected a multiple"),
    (lambda: fluid.optimizer.SGD(0.1, [1]), TypeError, "must hold parameters"),
]


@pytest.mark.parametrize(("call", "kind", "message"), CASES, ids=[case[2] for case in CASES])
def test_message(place, call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, errors.Error)
    assert len(str(caught.value)) < 300
    assert (ones(2) + 1).numpy().tolist() == [2, 2]


def test_a_tensor_from_another_place_is_refused(cuda):
    with gg.guard(gg.CPUPlace()):
        layer = Linear(2, 2)
    message = r"matmul: Y is on CPUPlace, expected the guard's CUDAPlace\(0\); create it inside"
    with gg.guard(cuda), pytest.raises(errors.PlaceError, match=message):
        layer(ones(1, 2))


def test_calls_outside_a_guard_say_so():
    with gg.guard(gg.CPUPlace()):
        x, layer = ones(1, 2), Linear(2, 2)
    for call in (
        lambda: gg.to_variable(np.ones(2)),
        lambda: layer(x),
        lambda: x + 1,
        lambda: gg.trace(layer, [x]),
        x.backward,
    ):
        with pytest.raises(errors.ModeError, match=r"only in dygraph mode.*with guard\(\)"):
            call()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("function", ["elementwise_div", "elementwise_floordiv", "elementwise_mod"])
def test_integers_cannot_be_divided_by_a_tensor_that_holds_zero(on_cpu, function, compiled):
    net = Net(lambda _, x, y: getattr(layers, function)(x + 1, y - 1) * 2)
    net.eval()
    run = gg.compile(net) if compiled else net
    x, good, bad = (gg.to_variable(np.array(v)) for v in ([6, 6], [3, 3], [3, 1]))
    assert run(x, good).numpy().tolist() == ([2, 2] if "mod" in function else [6, 6])
    with pytest.raises(ValueError, match="divide integers by zero"):
        run(x, bad)
