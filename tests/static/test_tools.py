"""The profiler, the check for NaN and other tools, around static programs."""

import os
import re

import numpy as np
import pytest

from gpugraph import fluid
from gpugraph.errors import NaNError, UnsupportedError
from gpugraph.fluid import layers
from gpugraph.porting import paddle
from gpugraph.porting.modules import lookup, module_for


@pytest.fixture
def step(session):
    """Trains on one number. It has run often enough to be planned."""
    root = layers.sqrt(fluid.data("x", [None, 1]))
    fluid.optimizer.Adam().minimize(layers.mean(layers.fc(root, 1)))
    session.start()

    def run(x):
        session.run({"x": np.full((1, 1), x, "float32")})

    for _ in range(3):
        run(1)
    return run


def test_the_profiler_sees_the_operators_of_each_run(step, capsys):
    with fluid.profiler.profiler("All", "total", os.devnull):
        step(1)
        fluid.profiler.reset_profiler()
        for _ in range(3):
            step(1)
    table = capsys.readouterr().out
    for name in "sqrt", "mul", "mul_grad", "AdamOptimizer":
        assert re.search(rf"^ *{name} +3 ", table, re.MULTILINE), table


def test_a_nan_stops_the_run_at_the_line_that_built_its_operator(step, session):
    before = session.value("fc_0.w_0")
    fluid.set_flags({"FLAGS_check_nan_inf": True})
    try:
        with pytest.raises(NaNError, match=r"root = layers\.sqrt") as raised:
            step(-1)
    finally:
        fluid.set_flags({"FLAGS_check_nan_inf": False})
    assert "session.run" not in str(raised.value)
    assert session.value("fc_0.w_0") == before


def test_operators_and_their_pairs_are_counted(session):
    layers.fc(layers.fc(fluid.data("x", [None, 2]), 2, act="relu"), 2)
    types, pairs = fluid.contrib.op_freq_statistic(fluid.default_main_program())
    assert types == [("mul", 2), ("elementwise_add", 2), ("relu", 1)]
    assert pairs == [("mul->elementwise_add", 2), ("elementwise_add->relu", 1), ("relu->mul", 1)]


def test_a_variable_is_loaded_from_a_file_by_an_operator(step, session, tmp_path):
    fluid.io.save_params(session.executor, tmp_path)
    with fluid.program_guard(fluid.Program()):
        layers.load(loaded := layers.create_tensor("float32"), str(tmp_path / "fc_0.w_0"))
        assert session.run(fetch=[loaded]) == [session.value("fc_0.w_0")]


def test_the_installation_is_checked_without_a_trace(session, capsys):
    fluid.install_check.run_check()
    assert "gpugraph is installed" in capsys.readouterr().out
    assert not fluid.default_main_program().global_block().ops


def test_paddle_2_switches_the_mode():
    paddle.disable_static(fluid.CPUPlace())
    try:
        assert fluid.in_dygraph_mode()
    finally:
        paddle.enable_static()
    paddle.enable_static()
    assert not fluid.in_dygraph_mode()


def test_a_deprecated_function_says_so(capsys):
    assert fluid.annotations.deprecated("1.0", "max")(min)(1, 2) == 1
    assert "use max instead" in capsys.readouterr().err


@pytest.mark.parametrize(
    "path",
    [
        "contrib.slim.quantization.quantization_pass.QuantizationFreezePass",
        "contrib.slim.graph.graph_wrapper.GraphWrapper",
        "contrib.quantize.quantize_transpiler.QuantizeTranspiler",
        "framework.IrGraph",
    ],
)
def test_graph_passes_import_and_say_why_they_do_not_run(path):
    assert hasattr(lookup(f"paddle.fluid.{path}"), "_supported_quantizable_op_type")
    assert module_for(f"paddle.fluid.{path}".rpartition(".")[0]) is not None
    with pytest.raises(UnsupportedError, match="graph passes"):
        lookup(f"paddle.fluid.{path}")()
