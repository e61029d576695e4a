"""The NaN switch, and the errors of raw operators."""

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import errors, fluid
from gpugraph.fluid import layers as L
from gpugraph.fluid.layer_helper import LayerHelper
from tests.support import Net, op_types, variable


@pytest.fixture
def watching(place):
    fluid.set_flags({"FLAGS_check_nan_inf": True})
    yield
    fluid.set_flags({"FLAGS_check_nan_inf": False})


def test_nan_in_the_forward_pass(watching):
    infinite = L.log(variable([0, 1]))
    with pytest.raises(errors.NaNError, match=r"(?s)elementwise_sub at .*infinite - inf.*infinity"):
        infinite - infinite
    with pytest.raises(errors.NaNError, match="held NaN already"):
        L.relu(variable([np.nan]))


def test_nan_in_a_gradient_names_the_forward_line(watching):
    x = variable([0, 1])
    root = L.sqrt(x)
    loss = L.mean(root * variable([0, 1]))
    with pytest.raises(errors.NaNError, match=r"(?s)gradient of sqrt at .*root = L.sqrt\(x\)"):
        loss.backward()


def test_nan_in_merged_operators(watching):
    layer = fluid.dygraph.Linear(2, 2, act="relu")
    with pytest.raises(errors.NaNError, match=r"out of matmul\+elementwise_add\+relu at"):
        layer(variable([[np.nan, 1]]))
    x = variable([[0, 1], [2, 0], [5, 5]])
    y = fluid.dygraph.BatchNorm(2, "relu6")(x)
    with pytest.raises(errors.NaNError, match=r"gradient of batch_norm\+relu6 at"):
        fluid.dygraph.grad(y, x, variable(np.full((3, 2), np.inf)))


def test_sound_programs_pass_the_check(watching):
    x = variable([[0, -np.inf, 2]])
    L.softmax(x).backward()
    assert np.isfinite(x.gradient()).all()
    assert gg.compile(Net(lambda net, x: L.relu(x) + 1))(x).numpy().tolist() == [[1, 1, 3]]


def test_without_the_switch_nan_passes(on_cpu):
    assert np.isnan(L.sqrt(variable([-1])).numpy())


@pytest.mark.parametrize(
    ("type", "inputs", "attrs", "message"),
    [
        ("c_gen_nccl_id", "", {}, "does not have the operator c_gen_nccl_id"),
        ("relu", "X Y", {}, r"relu \(.* not with a tensor as Y\)"),
        ("relu", "X", {"slope": 0.1}, r"relu \(.* not with slope=0.1\)"),
        ("softmax", "X", {"axis": "last"}, "axis is 'last', expected int"),
        ("elementwise_add", "X", {}, "needs the input Y"),
        ("transpose2", "X", {}, "needs the attribute axis"),
    ],
)
def test_raw_operators_ignore_nothing(on_cpu, type, inputs, attrs, message):
    helper = LayerHelper("mine")
    out = helper.create_variable_for_type_inference("float32")
    with pytest.raises(errors.Error, match=message):
        helper.append_op(type, dict.fromkeys(inputs.split(), variable([1])), {"Out": out}, attrs)
    with pytest.raises(errors.ArgumentError, match="has not been the output of any operator"):
        out.numpy()


def test_an_output_that_is_not_computed_says_so(on_cpu):
    _, unused = fluid.core.ops.reshape2(variable([1, 2]), "shape", [2, 1])
    with pytest.raises(errors.ArgumentError, match="does not compute the output XShape"):
        unused + 1


def test_raw_operators_are_traced(on_cpu):
    net = Net(lambda net, x: fluid.core.ops.scale(fluid.core.ops.abs(x), "scale", 2.0))
    _, program = gg.trace(net, [variable([1])])
    assert op_types(program) == ["abs", "scale"]
    assert program(np.array([-3], "float32")).numpy().tolist() == [6]
