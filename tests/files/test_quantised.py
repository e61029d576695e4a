"""Quantised models: hand-made ones, and those that each real Paddle's tools write."""

from dataclasses import replace

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.core.dtypes import VarType, var_type
from gpugraph.errors import ArgumentError, ShapeError, UnsupportedOperatorError, WeightsError
from gpugraph.fluid import layers as L
from gpugraph.fluid.dygraph import BatchNorm, Conv2D
from gpugraph.formats.paddle import layouts
from gpugraph.formats.paddle.description import Description
from gpugraph.formats.paddle.exporters import Export
from gpugraph.formats.paddle.program_desc import Floats
from gpugraph.graph.program import Op, Var
from gpugraph.ops.nn.quantisation import dequantize_linear, quantize_linear
from tests.files.commands import succeeds
from tests.files.onnx_runtime import Exported
from tests.files.saved_cases import results
from tests.files.test_imported_models import PADDLES, exported  # noqa: F401
from tests.files.test_saved_in_paddle import TARGETS, Batch
from tests.support import Net, as_trained, assert_close, normal, op_types

CLASSIC, MODERN = 1008005, 2006002
HALVES = np.float32([[-200, -127.5, -2.5, -1.5, -0.5, 0.49999997, 0.5, 1.5, 2.5, 126.5, 200, 0]])
#: What Paddle makes of them.
AWAY = [-127, -127, -3, -2, -1, 0, 1, 2, 3, 127, 127, 0]
EVEN = [-2, -2, 0, 0, 0, 2, 2, 126, 127, 0]


def loaded(folder, ops, x, arrays, version=MODERN, stated=None):
    """A model from `x` to `y`. `stated` replaces what the file says of some stored arrays."""
    like = arrays | (stated or {})
    variables = {n: Var(n, (), VarType.FP32) for op in ops for n in op.output_arg_names}
    variables |= {n: Var(n, a.shape, var_type(a.dtype), True) for n, a in like.items()}
    variables["x"] = Var("x", (-1, *x.shape[1:]), VarType.FP32)
    description = Description("ProgramDesc", version, ops, variables, ["x"], ["y"])
    layouts.save_combined(Export(description, arrays), folder / "given")
    return gg.load_program(folder / "given")


def learnt(type="fake_quantize_moving_average_abs_max", out="y", **attrs):
    slots = {"X": ["x"], "InScale": ["s"]}, {"Out": [out], "OutScale": ["s"]}
    return Op(type, *slots, {"is_test": True, **attrs})


def linear(type, x, out, **attrs):
    return Op(type, {"X": [x], "Scale": ["s"]}, {"Y": [out]}, {"quant_axis": -1, **attrs})


def every_form(program, folder):
    yield from (program, gg.fuse_bn(program)[0], gg.compile(program))
    for name in ("classic", "modern.pdmodel"):
        program.save(folder / name)
        yield gg.load_program(folder / name)


@pytest.mark.parametrize(
    ("op", "version", "expected"),
    [
        (learnt(), MODERN, AWAY),
        (learnt(), CLASSIC, [-127, -127, *EVEN]),
        (learnt("fake_quantize_range_abs_max", round_type=0), MODERN, [-128, -128, *EVEN]),
        (learnt("fake_quantize_dequantize_moving_average_abs_max"), MODERN, AWAY),
        (learnt("quantize"), CLASSIC, [-127, -127, *EVEN]),
        (linear("quantize_linear", "x", "y"), MODERN, [-128, -128, *EVEN]),
        (linear("quantize_linear", "x", "y", only_observer=True), MODERN, HALVES[0]),
    ],
)
def test_halves_go_where_the_writer_puts_them(place, tmp_path, op, version, expected):
    program = loaded(tmp_path, [op], HALVES, {"s": np.float32([127])}, version)
    for run in every_form(program, tmp_path):
        np.testing.assert_array_equal(run(HALVES).numpy()[0], expected)
    np.testing.assert_array_equal(Exported(program, tmp_path / "m.onnx")(HALVES)[0][0], expected)


LEVELS, STEPS = np.arange(-6, 6, dtype=np.int8).reshape(4, 3) * 21, np.float32([0.5, 2, 0.25])
TIMES_W = Op("mul", {"X": ["x"], "Y": ["w"]}, {"Out": ["y"]})


def test_levels_stored_for_a_float_variable(place, tmp_path):
    ops = [linear("dequantize_linear", "q", "w", quant_axis=1), TIMES_W]
    x, stated = normal(2, 4), {"q": np.float32(LEVELS), "s": STEPS}
    for said in ({}, stated):
        arrays = {"q": LEVELS, "s": STEPS[None] if said else STEPS}
        program = loaded(tmp_path, ops, x, arrays, stated=said)
        assert op_types(gg.fuse_bn(program)[0]) == ["mul"]
        for run in every_form(program, tmp_path):
            assert_close(run(x), x.astype(float) @ (LEVELS * STEPS.astype(float) / 127))


def test_weights_alone(on_cpu, tmp_path):
    attrs = {"quantize_weight_bits": 8, "w_quant_scale": Floats(STEPS.tolist())}
    x, given = normal(2, 4), ({"w": LEVELS}, CLASSIC, {"w": np.float32(LEVELS)})
    program = loaded(tmp_path, [replace(TIMES_W, attrs=attrs)], x, *given)
    assert_close(program(x), x.astype(float) @ (LEVELS * STEPS))
    with pytest.raises(WeightsError, match="w is int8, expected float32"):
        loaded(tmp_path, [TIMES_W], x, *given)


def test_the_gradient_passes_straight_through(place):
    x, scale = gg.to_variable(HALVES), gg.to_variable(np.float32([3]))
    x.stop_gradient = False
    levels = quantize_linear(x, scale, quant_axis=-1)
    L.reduce_sum(dequantize_linear(levels, scale, quant_axis=-1)).backward()
    assert_close(x.gradient(), np.ones_like(HALVES))


def test_what_is_refused(on_cpu, tmp_path):
    scale = {"s": np.float32([1])}
    with pytest.raises(UnsupportedOperatorError, match="saved in training mode"):
        loaded(tmp_path, [learnt(is_test=False)], HALVES, scale)
    with pytest.raises(UnsupportedOperatorError, match="floats of 8 bits"):
        loaded(tmp_path, [linear("quantize_linear", "x", "y", qmax=448)], HALVES, scale)
    x, scales = gg.to_variable(HALVES), gg.to_variable(STEPS)
    with pytest.raises(ShapeError, match="Scale has 3 values, expected 12"):
        quantize_linear(x, scales, quant_axis=1)
    with pytest.raises(ArgumentError, match="bit_length is 0"):
        quantize_linear(x, scales, bit_length=0)


def test_a_fold_is_checked_without_the_rounding(on_cpu, tmp_path):
    def forward(net, x):
        scale = L.fill_constant([1], "float32", 4.0)
        levels = quantize_linear(net.norm(net.conv(x)), scale, quant_axis=-1, bit_length=10)
        return dequantize_linear(levels, scale, quant_axis=-1, bit_length=10)

    net = as_trained(Net(forward, conv=Conv2D(3, 16, 3), norm=BatchNorm(16)))
    gg.trace(net, [gg.to_variable(normal(1, 3, 160, 160))])[1].save(tmp_path / "m.pdmodel")
    out = succeeds("fuse-bn", tmp_path / "m.pdmodel", tmp_path / "fused", "--place", "cpu")
    assert "1 batch norm folded" in out
    assert "Without rounding the activations" in out


@pytest.fixture(scope="module", params=["PADDLE_PYTHON", *PADDLES])
def written(request, exported):  # noqa: F811
    """Each model's name, program, input and results."""
    cases = []
    for path in sorted(exported("export_quantised.py", request.param).glob("*.npz")):
        arrays = dict(np.load(path))
        x = arrays.pop("x")
        cases.append((path.stem, gg.load_program(path.with_suffix("")), x, [*arrays.values()]))
    assert len(cases) > 30
    return cases


@pytest.mark.slow
def test_as_in_paddle(written, on_cpu, tmp_path):
    for name, program, x, expected in written:
        fused, report = gg.fuse_bn(program)
        found = [results(each, [x]) for each in (program, fused, gg.compile(program))]
        found.append(Exported(program, tmp_path / "m.onnx")(x))
        for outputs in found:
            for out, wanted in zip(outputs, expected, strict=True):
                most = (2e-7 if name.startswith("op_") else 1e-5) * np.abs(wanted).max()
                np.testing.assert_allclose(out, wanted, 0, most, err_msg=name)
        # A batch norm stays only behind a rounding, or a scale that follows the input.
        for left in report.left:
            assert "follows quantize_linear" in left.reason or "abs_max_1" in name, name


@pytest.mark.slow
@pytest.mark.parametrize("version", TARGETS)
def test_saved_again(written, on_cpu, tmp_path, version):
    batch = Batch(tmp_path, version)
    for name, program, x, expected in written:
        for each in (program, gg.fuse_bn(program)[0])[: 1 if name.startswith("op_") else 2]:
            each.save(batch.expect(name, each, [x], expected, 1e-5) / batch.file)
    assert batch.failures() == {}
