"""Inference models with branches and loops pass between gpugraph and Paddle 1.8, both ways."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from gpugraph import fluid
from gpugraph.core.modes import switched
from tests.static import control_flow_models as models
from tests.support import assert_close

needs_paddle = pytest.mark.skipif("PADDLE_PYTHON" not in os.environ, reason="needs Paddle 1.8.5")


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        assert actual[key].dtype == value.dtype
        assert_close(actual[key], value)


def in_paddle(action, folder):
    command = os.environ["PADDLE_PYTHON"], "-m", models.__name__, action, folder
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("name", models.MODELS)
def test_a_saved_model_gives_the_same_when_loaded(session, name, tmp_path):
    expected = models.save(fluid, session.place, name, str(tmp_path))
    assert_same(models.run(fluid, session.place, name, str(tmp_path)), expected)


@pytest.fixture(scope="module")
def saved_by_paddle(tmp_path_factory):
    in_paddle("save", folder := tmp_path_factory.mktemp("models"))
    return folder


# In saving a decoder with `impute_finished`, Paddle cuts away an operator that it then needs.
@needs_paddle
@pytest.mark.parametrize("name", [name for name in models.MODELS if name != "greedy_decoder"])
def test_paddles_model_runs_here(session, saved_by_paddle, name):
    actual = models.run(fluid, session.place, name, str(saved_by_paddle / name))
    assert_same(actual, dict(np.load(saved_by_paddle / f"{name}.npz")))


@needs_paddle
def test_paddle_runs_our_models(tmp_path):
    with switched(place=None):
        ours = {
            n: models.save(fluid, fluid.CPUPlace(), n, str(tmp_path / n)) for n in models.MODELS
        }
    in_paddle("run", tmp_path)
    for name, expected in ours.items():
        assert_same(dict(np.load(tmp_path / f"{name}.npz")), expected)
