"""`gpugraph check` finds what is missing through every way of naming it, and nothing else."""

import json
import textwrap

import pytest

from gpugraph.cli import main

SPARE = " (no script imports this file)"


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(source, name="a.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
        status = main(["check", "."])
        *parts, summary = capsys.readouterr().out.split("\n\n")
        lines = [line.removesuffix(SPARE) for line in "".join(parts[:1]).splitlines()]
        assert status == bool(lines)
        assert summary.startswith(f"{len(lines)} problem")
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
            L.device.get_places().shape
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
        10: "paddle.fluid.layers.device",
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
        "笔记 1.ipynb:cell 5:1: not checked",
        "笔记 1.ipynb:cell 3:3: paddle.fluid.gone is not in gpugraph",
        "笔记 1.ipynb:cell 4:5: paddle.fluid.lost is not in gpugraph",
        "old.py:1: not checked",
        "torn.ipynb:1: not checked",
    ]


def test_nothing_to_check(tmp_path, capsys):
    assert main(["check", str(tmp_path)]) == main(["check", str(tmp_path / "no")]) == 1
    assert "no Python file" in capsys.readouterr().err


def test_attributes_of_objects(check):
    lines = check("""
        import paddle.fluid as fluid
        from paddle.fluid.incubate.fleet.collective import fleet
        exe = fluid.Executor(fluid.CPUPlace())
        exe.walk()
        exe.run(fetch=[])
        fluid.default_main_program().global_block().no_such
        fleet.no_such()
        fluid.layers.relu.no_such
        getattr(fluid.layers, "no_such")(1)

        def sound(other):
            exe.run(feed={}), exe.place, exe.mine, getattr(fluid, "no_such", None)
            exe.mine = fluid.Linear(1, 1).anything
            either = fluid.Program() if other else other
            either = fluid.Scope()
            return either.anything, fluid.layers.relu(other).op, fluid.dygraph.nn.utils.flatten
    """)
    assert lines == [
        "a.py:4: paddle.fluid.Executor().walk is not in gpugraph",
        "a.py:5: paddle.fluid.Executor().run has no argument 'fetch'",
        "a.py:6: paddle.fluid.default_main_program().global_block().no_such is not in gpugraph",
        "a.py:7: paddle.fluid.incubate.fleet.collective.fleet.no_such is not in gpugraph",
        "a.py:8: paddle.fluid.layers.relu.no_such is not in gpugraph",
        "a.py:9: paddle.fluid.layers.no_such is not in gpugraph",
    ]


@pytest.fixture
def project(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, **files):
        for name, text in files.items():
            path = tmp_path / f"{name.replace('__', '/').replace('INIT', '__init__')}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        status = main(["check", *arguments])
        return status, [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    return run


MAIN = "\nif __name__ == '__main__': pass"
FILES = {
    "app__train": "import sys\nsys.path.append('../lib')\nimport nets.deep, common" + MAIN,
    "app__predict": "import paddle.fluid" + MAIN,
    "app__nets__INIT": "",
    "app__nets__deep": "def f():\n from . import block",
    "app__nets__block": "import importlib, paddle.fluid.gone\nimportlib.import_module('late')",
    "app__late": "import paddle.fluid.gone, train",
    "app__prune": "from paddle.fluid.contrib.slim import Compressor",
    "lib__common": "import paddle.fluid as F\nF.layers.relu(x=1, slope=1)",
}


def test_a_script_is_checked_with_what_it_imports(project):
    status, lines = project("app/train.py", **FILES)
    assert status == 1
    assert sorted(line.partition(":")[0] for line in lines[:4]) == [
        "",
        "app/late.py",
        "app/nets/block.py",
        "lib/common.py",
    ]
    assert project("app/predict.py") == (0, ["0 problems in 1 file"])


def test_a_project_ends_with_its_scripts_and_a_summary_by_cause(project):
    _, lines = project(".", **FILES)
    assert [line.partition(":")[0] for line in lines if line.endswith(SPARE)] == ["app/prune.py"]
    assert lines[-8:] == [
        "app/predict.py 1 0",
        "app/train.py 6 3",
        "(never imported) 1 1",
        "",
        "4 problems in 8 files",
        "2 is not in gpugraph: fluid.gone",
        "1 belongs to the graph passes of Paddle's quantization and compression: "
        "fluid.contrib.slim.Compressor",
        "1 is an unknown argument: fluid.layers.relu(slope=)",
    ]


def test_paddle_2_takes_one_line(project):
    later = "import paddle, paddle.fluid\nimport paddle.nn as nn\n" + "nn.ReLU(paddle.erf(1))\n" * 9
    status, (line,) = project(".", net=later)
    assert status == 1
    assert "written for Paddle 2 (paddle.nn)" in line
    assert "net.py:3: paddle.erf is not in gpugraph" in project(".", "--all")[1]
    mostly_fluid = "import paddle\npaddle.seed(1)\n" + "paddle.fluid.CPUPlace()\n" * 3
    assert project(".", net=mostly_fluid)[1][-1] == "1 belongs to Paddle 2: seed"
