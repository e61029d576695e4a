"""`gpugraph check` finds what is missing through every way of naming it, and nothing else."""

import json
import textwrap

import pytest

from gpugraph.cli import main


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(source, name="a.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
        status = main(["check", "."])
        *lines, total = capsys.readouterr().out.splitlines()
        assert status == bool(lines)
        assert total.startswith(f"{len(lines)} problem")
        return lines

    return run


def test_each_way_of_naming(check):
    lines = check("""
        import paddle
        import paddle.fluid as F
        from paddle.fluid import layers as L, nothing
        from paddle.fluid.layers import *
        import paddle.nn.functional
        D = F.dygraph

        def f(x, helper):
            F.contrib.slim.Compressor(x)
            L.filter_by_instag(x).shape
            D.Missing
            relu(x, slope=1)
            paddle.fluid.core.ops.no_such(x)
            helper.append_op(type="c_comm_init")
            from paddle.incubate.hapi import Model
    """)
    expected = {
        3: "paddle.fluid.nothing is not in gpugraph",
        5: "paddle.nn.functional is not in gpugraph",
        9: "paddle.fluid.contrib.slim.Compressor belongs to the graph passes",
        10: "paddle.fluid.layers.filter_by_instag",
        11: "paddle.fluid.dygraph.Missing is not in gpugraph",
        12: "paddle.fluid.layers.relu has no argument 'slope'",
        13: "paddle.fluid.core.ops.no_such is not in gpugraph",
        14: "the operator c_comm_init is not in gpugraph",
        15: "paddle.incubate.hapi.Model is an experimental API",
    }
    for line, (number, text) in zip(lines, expected.items(), strict=True):
        assert line.startswith(f"a.py:{number}: {text}")


def test_a_static_program_has_no_problems(check):
    assert not check("""
        import paddle
        import paddle.fluid as fluid
        from paddle.fluid.contrib.mixed_precision import decorate

        paddle.enable_static()
        x = fluid.data("x", [None, 2])
        decorate(fluid.optimizer.SGD(0.1)).minimize(fluid.layers.mean(fluid.layers.fc(x, size=1)))
        fluid.optimizer.ExponentialMovingAverage(decay=0.9).update()
        x.block.append_op(type="save", inputs={"X": x}, attrs={"file_path": "x"})
        fluid.Executor(fluid.CPUPlace()).run(fluid.CompiledProgram(fluid.default_main_program()))
    """)


def test_a_sound_program_is_not_run_and_has_no_problems(check):
    source = """
        raise SystemExit("it ran")
        import paddle
        from paddle import fluid
        from paddle.fluid import layers
        from paddle.fluid.layers.tensor import assign
        from .paddle import mine
        fluid.default_main_program().random_seed = 1
        fluid.layers.my_patch = paddle.__version__.split(".")
        kind = fluid.core.VarDesc.VarType.FP32

        def f(fluid):
            layers = []
            layers.append(fluid.anything)
            return [paddle.x for paddle in layers], paddle.batch(f, batch_size=2)
    """
    assert check(source) == []


def test_notebooks_and_files_that_cannot_be_read(check):
    cells = [
        {"cell_type": "markdown", "source": ["fluid.data"]},
        {"cell_type": "code", "source": ["!ls\n", "%time 1\n", "from paddle import fluid"]},
        {"cell_type": "code", "source": ["x = (1\n %b)\n", "fluid.gone()"]},
        {"cell_type": "code", "source": "cd work\nx = !ls\n!python a.py \\\n  --lr 3\nfluid.lost"},
        {"cell_type": "code", "source": "print 'two'"},
    ]
    check("print 'two'", "old.py")
    check("import paddle.gone", ".hidden/b.py")
    check("{", "torn.ipynb")
    lines = check(json.dumps({"cells": cells}), "笔记 1.ipynb")
    assert [line.split(", since")[0] for line in lines] == [
        "old.py:1: not checked",
        "torn.ipynb:1: not checked",
        "笔记 1.ipynb:cell 5:1: not checked",
        "笔记 1.ipynb:cell 3:3: paddle.fluid.gone is not in gpugraph",
        "笔记 1.ipynb:cell 4:5: paddle.fluid.lost is not in gpugraph",
    ]


def test_nothing_to_check(tmp_path, capsys):
    assert main(["check", str(tmp_path)]) == main(["check", str(tmp_path / "no")]) == 1
    assert "no Python file" in capsys.readouterr().err
