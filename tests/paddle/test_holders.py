"""A name can be reached through every module that holds it in Paddle 1.8.5."""

import os
import subprocess
import sys

import numpy as np
import pytest

from gpugraph import fluid
from gpugraph.errors import ArgumentError, UnsupportedError
from gpugraph.fluid import _holders, _namespace
from gpugraph.porting.modules import MISSING, lookup
from tests.paddle import holders

IMPORT_ALL = """
import importlib
import paddle.fluid as fluid
from gpugraph.fluid import _holders
assert not _holders._table.cache_info().currsize, "importing paddle read the table"
for name in _holders.modules():
    importlib.import_module(name)
import paddle
from paddle.fluid.data import data
from paddle.common_ops_import import *
assert fluid.data is data and callable(paddle.batch) and callable(fluid.layers.rnn)
assert LayerHelper is fluid.layer_helper.LayerHelper and paddle.dataset.mnist.numpy.ones
"""


def test_every_module_imports_and_hides_no_function():
    command = [sys.executable, "-m", "gpugraph", "run", "-"]
    done = subprocess.run(command, input=IMPORT_ALL, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr


def works(found):
    return found is not MISSING and not _namespace.reason_for(found)


def test_what_we_have_is_in_every_module_that_holds_it():
    lacking = []
    for module in _holders.modules():
        for name, origin in _holders.origins(module).items():
            if origin.module.startswith("paddle") and not module.endswith("_pb2"):
                wanted = lookup(".".join(filter(None, origin)))
                found = getattr(_namespace.module_for(module), name, MISSING)
                if works(wanted) and not works(found):
                    lacking.append(f"{module}.{name}")
    assert not lacking


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("core_avx", fluid.core),
        ("dygraph.nn.utils", fluid.layers.utils),
        ("dygraph.nn.F", fluid.layers.nn),
        ("dygraph.nn.Constant", fluid.initializer.Constant),
        ("layers.nn.Normal", fluid.initializer.Normal),
        ("layers.rnn.flatten", fluid.layers.utils.flatten),
        ("layers.tensor.numpy", np),
        ("compiler.InferAnalysisConfig", fluid.core.AnalysisConfig),
        ("dygraph.dygraph_to_static.ProgramTranslator", fluid.dygraph.ProgramTranslator),
    ],
)
def test_it_is_the_same_object(path, expected):
    assert lookup(f"paddle.fluid.{path}") is expected


def test_internals_import_and_say_so_when_called():
    assert fluid.framework.GRAD_VAR_SUFFIX == "@GRAD"
    with pytest.raises(UnsupportedError, match=r"backward\._find_op_path_ is a part of Paddle's"):
        fluid.backward._find_op_path_()
    with pytest.raises(UnsupportedError, match="graph passes"):
        fluid.contrib.slim.core.Compressor()
    assert not hasattr(fluid.layers.nn, "no_such_name")


def test_a_placeholder_inside_a_guard_has_no_value(on_cpu):
    with pytest.raises(ArgumentError, match=r"the tensor a has no value.*to_variable"):
        fluid.layers.relu(fluid.data("a", [None, 3]))


@pytest.mark.slow
@pytest.mark.skipif("PADDLE_PYTHON" not in os.environ, reason="needs a Python with Paddle 1.8.5")
def test_the_table_is_paddles(tmp_path):
    command = [os.environ["PADDLE_PYTHON"], "-m", "tests.paddle.holders", tmp_path / "table"]
    subprocess.run(command, cwd=holders.TABLE.parents[2], check=True)
    assert (tmp_path / "table").read_text() == holders.TABLE.read_text()
