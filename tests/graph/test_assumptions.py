"""What Python read during a trace is checked at every run, in memory and in every kind of file."""

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import errors
from gpugraph.fluid import layers as L
from tests.files.baked_cases import CASES
from tests.support import Net, assert_close, normal

pytestmark = pytest.mark.filterwarnings("ignore::gpugraph.errors.TraceWarning")


def saved(name):
    def through(program, folder):
        program.save(folder / name)
        return gg.load_program(folder / name)

    return through


def exported(program, folder):
    runtime = pytest.importorskip("onnxruntime")
    rank = len(program.global_block().var("x").shape)
    gg.export_onnx(program, folder / "m.onnx", input_shapes={"x": [-1] * rank})
    session = runtime.InferenceSession(folder / "m.onnx")

    def run(x):
        try:
            return session.run(None, {"x": x})[0]
        except Exception as error:
            raise errors.Error from error

    return run


WAYS = {
    "program": lambda program, folder: program,
    "compiled": lambda program, folder: gg.compile(program),
    "classic": saved("model"),
    "modern": saved("m.pdmodel"),
    "loaded and compiled": lambda program, folder: gg.compile(saved("model")(program, folder)),
    "onnx": exported,
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_program_gives_the_layers_result_or_raises(on_cpu, tmp_path, case, way):
    run = way(case.program(), tmp_path)
    for x in case.good:
        assert_close(run(x), case.expected(x))
    for x in case.bad:
        with pytest.raises(errors.Error):
            np.asarray(run(x))


def test_the_warning_and_the_error_name_the_line(place):
    def forward(net, x):
        return (x * 2, x) if L.mean(x) > 0 else (x * 3, x)

    x, line = np.ones((2, 3), "float32"), forward.__code__.co_firstlineno + 1
    with pytest.warns(errors.TraceWarning, match="keeps this branch") as caught:
        program = gg.trace(Net(forward), [gg.to_variable(x)])[1]
    assert (caught[0].filename, caught[0].lineno) == (__file__, line)
    outer = gg.trace(Net(lambda net, x: program(x)[0] + 1), [gg.to_variable(x)])[1]
    assert outer.global_block().var(outer.fetch_names[0]).shape == (-1, 3)
    for run in (program, gg.compile(program), outer):
        with pytest.raises(errors.ArgumentError, match=rf"test_assumptions\.py:{line}"):
            run(-x)


def test_printing_a_shape_bakes_nothing_in(on_cpu):
    def forward(net, x):
        print(f"the shape is {x.shape}")
        return x * 2

    program = gg.trace(Net(forward), [gg.to_variable(normal(2, 3))])[1]
    assert_close(program(normal(4, 5)), normal(4, 5) * 2)
