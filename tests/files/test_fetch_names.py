"""Any variable of a program can be made an output, by a function or by a command."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import gpugraph as gg
from gpugraph.errors import ArgumentError, ArgumentTypeError, UnsupportedOperatorError
from gpugraph.fluid import layers as L
from gpugraph.fluid.dygraph import BatchNorm, Conv2D
from gpugraph.formats.paddle import exporters, layouts
from tests.files.commands import fails, succeeds
from tests.support import Net, as_trained, assert_close, normal, op_types


@pytest.fixture
def model(on_cpu, tmp_path):
    """A saved program of two inputs, a variable that needs only one, that input, and its value."""

    def forward(net, x, y):
        return L.tanh(net.norm(net.conv(x))) + y

    net, x = as_trained(Net(forward, conv=Conv2D(3, 3, 1), norm=BatchNorm(3))), normal(2, 3, 4, 4)
    _, program = gg.trace(net, [gg.to_variable(x), gg.to_variable(x + 1)])
    program.save(tmp_path / "m")
    (name,) = program.ops[op_types(program).index("tanh")].input("X")
    return program, name, x, net.norm(net.conv(gg.to_variable(x))).numpy()


def test_functions(model, tmp_path):
    program, name, x, expected = model
    names = [name, program.feed_names[0], program.all_parameters()[0].name]
    fused, report = gg.fuse_bn(program, fetch_names=[name])
    assert (len(report.folded), fused.feed_names) == (1, program.feed_names[:1])
    assert_close(fused(x), expected)
    value, feed, weight = gg.load_program(tmp_path / "m", fetch_names=names)(x)
    assert_close(value, expected)
    assert_close(feed, x)
    assert_close(weight, program._weights[names[2]])
    gg.export_onnx(program, tmp_path / "m.onnx", fetch_names=[name])
    graph = onnx.load(tmp_path / "m.onnx").graph
    assert [x.name for x in (*graph.input, *graph.output)] == [program.feed_names[0], name]


def test_what_follows_need_not_be_supported(model, tmp_path):
    program, name, x, expected = model
    export = exporters.export(program)
    ops = [replace(op, type="custom") if op.type == "tanh" else op for op in export.description.ops]
    odd = replace(export, description=replace(export.description, ops=ops))
    layouts.save_combined(odd, tmp_path / "odd")
    with pytest.raises(UnsupportedOperatorError, match="custom"):
        gg.load_program(tmp_path / "odd")
    assert_close(gg.load_program(tmp_path / "odd", fetch_names=[name])(x), expected)


def test_commands(model, tmp_path):
    program, name, x, expected = model
    source, inputs, out = tmp_path / "m", tmp_path / "in.npz", tmp_path / "out.npz"
    np.savez(inputs, **{program.feed_names[0]: x})
    succeeds("infer", source, "--inputs", inputs, "--outputs", out, "--fetch", name)
    assert_close(np.load(out)["out0"], expected)
    succeeds("fuse-bn", source, tmp_path / "fused", "--fetch", name)
    assert_close(gg.load_program(tmp_path / "fused")(x), expected)
    succeeds("convert", source, tmp_path / "m.onnx", "--fetch", name)
    assert [x.name for x in onnx.load(tmp_path / "m.onnx").graph.output] == [name]
    assert "only for ONNX" in fails("convert", source, tmp_path / "w.npz", "--fetch", name)
    assert "has no program" in fails("fuse-bn", inputs, tmp_path / "w.npz", "--fetch", name)
    message = fails("convert", source, tmp_path / "m.onnx", "--fetch", name + "x")
    assert f"no variable '{name}x' to fetch; the closest are '{name}'" in message


def test_mistakes(model):
    with pytest.raises(ArgumentError, match="fetch_names is empty"):
        gg.fuse_bn(model[0], fetch_names=[])
    with pytest.raises(ArgumentTypeError, match="expected a list of variables' names"):
        gg.fuse_bn(model[0], fetch_names=[1])
