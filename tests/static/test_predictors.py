"""A predictor says what is wrong with its inputs, and keeps to a scope of its own."""

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid
from gpugraph.errors import ArgumentError, ArgumentTypeError, ShapeError
from gpugraph.fluid import core

ONES = np.ones((1, 2), "float32")


@pytest.fixture
def folder(session, tmp_path):
    y = fluid.layers.fc(fluid.data("x", [1, 2]), 1, param_attr=fluid.initializer.Constant(1))
    session.run(program=fluid.default_startup_program())
    fluid.io.save_inference_model(tmp_path, ["x"], [y], session.executor, None, "model", "params")
    return tmp_path


def config_of(folder):
    return core.AnalysisConfig(str(folder / "model"), str(folder / "params"))


def test_it_takes_any_batch_and_ignores_the_scope_and_the_mode(folder, session):
    session.tensor("fc_0.w_0").set(np.zeros((2, 1), "float32"), session.place)
    with gg.guard(session.place):
        predictor = core.create_paddle_predictor(config_of(folder))
        (y,) = predictor.run([core.PaddleTensor(np.full((3, 2), 0.75))])
    assert y.as_ndarray().tolist() == [[1.5]] * 3
    assert not session.value("fc_0.w_0").any()


def test_a_model_may_come_from_memory(folder):
    model, params = ((folder / name).read_bytes() for name in ("model", "params"))
    (config := core.AnalysisConfig()).set_model_buffer(model, len(model), params, len(params))
    (y,) = core.create_paddle_predictor(config).run([core.PaddleTensor(ONES)])
    assert y.data.float_data() == [2]


def test_mistakes(folder):
    predictor, short = core.create_paddle_predictor(config_of(folder)), core.PaddleTensor(ONES)
    short.shape = [2, 2]
    with pytest.raises(ShapeError, match="2 numbers for the shape"):
        predictor.run([short])
    with pytest.raises(ArgumentError, match=r"got 0 inputs, expected \['x'\]"):
        predictor.run([])
    with pytest.raises(ArgumentTypeError, match="a list of inputs"):
        predictor.run(ONES)
    with pytest.raises(ArgumentError, match="no input 'y'"):
        predictor.get_input_tensor("y")
    with pytest.raises(ArgumentError, match="'x' has no values"):
        predictor.zero_copy_run()
    with pytest.raises(ArgumentError, match="names no model"):
        core.create_paddle_predictor(core.AnalysisConfig())
