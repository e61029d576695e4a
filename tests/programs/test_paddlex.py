"""PaddleX 1.3, unedited, trains, saves, resumes and exports, alone and beside Paddle 1.8.5."""

import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.programs import shapes

pytestmark = pytest.mark.slow
JOB = Path(__file__).with_name("paddlex_job.py")


def setting(name):
    return os.environ.get(name) or pytest.skip(f"{name} is not set")


class Job:
    """Two epochs of one step each, in a folder beside the data."""

    def __init__(self, task, data, name, *options, in_paddle=False):
        self.task, self.data, self.folder = task, data, data.with_name(name)
        if in_paddle:
            python, packages = [setting("PADDLE_PYTHON")], setting("GPUGRAPH_PADDLEX_37")
        else:
            python, packages = (
                [sys.executable, "-m", "gpugraph", "run"],
                setting("GPUGRAPH_PADDLEX"),
            )
        done = subprocess.run(
            [*python, JOB, task, data, self.folder, *options],
            env={**os.environ, "PYTHONPATH": packages, "CUDA_VISIBLE_DEVICES": ""},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr[-3000:]
        self.losses = [float(x) for x in re.findall(r"finished, loss=([^, ]+)", done.stdout)]
        self.found = json.loads((self.folder / "found.json").read_text())
        self.saved = self.folder / "epoch_2", self.folder / "export"

    def optimizer(self, epoch):
        return pickle.loads((self.folder / f"epoch_{epoch}" / "model.pdopt").read_bytes())


@pytest.fixture(scope="module", params=["classifier", "detector", "segmenter"])
def ours(request, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param)
    shapes.write(root / "data")
    yield Job(request.param, root / "data", "ours")
    shutil.rmtree(root)  # gigabytes of checkpoints


def assert_same_predictions(actual, expected):
    """Rows with nearly equal scores may swap, and the last of a detector's may drop out."""
    actual, expected = np.array(actual), np.array(expected)
    assert actual.shape == expected.shape
    distances = np.abs(expected[:64, None] - actual).max(axis=2).min(axis=1)
    assert distances.max() < 1e-4


def assert_same_steps(actual, expected):
    """Compares the states of two optimizers.

    Rounding flips a few ReLUs. Through batch norm on so few pixels, that moves Paddle's own
    gradients by 2% when its weights change in the last bit.
    """
    assert {k: v.shape for k, v in actual.items()} == {k: v.shape for k, v in expected.items()}
    filters = [name for name, value in expected.items() if value.ndim > 1]
    assert filters
    for name in filters:
        error = np.linalg.norm(actual[name] - expected[name])
        assert error <= 0.1 * np.linalg.norm(expected[name]), name
    assert actual["@LR_DECAY_COUNTER@"] == expected["@LR_DECAY_COUNTER@"]


def test_training_lowers_the_loss(ours):
    first, second = ours.losses
    assert second < first


def test_saved_and_exported_models_predict_as_the_trained_one(ours):
    assert_same_predictions(ours.found["loaded"], ours.found["trained"])
    assert_same_predictions(ours.found["exported"], ours.found["trained"])
    for name, value in ours.found["metrics"].items():
        np.testing.assert_allclose(ours.found["loaded_metrics"][name], value, rtol=0.01)


def test_resuming_takes_the_same_step(ours):
    resumed = Job(ours.task, ours.data, "resumed", "--resume", ours.folder / "epoch_1")
    np.testing.assert_allclose(resumed.losses, ours.losses[1:], rtol=1e-4)
    assert_same_steps(resumed.optimizer(2), ours.optimizer(2))


def test_paddle_trains_alike_and_each_goes_on_from_the_other(ours):
    options = "--weights", ours.folder / "start", "--load", *ours.saved
    paddle = Job(ours.task, ours.data, "paddle", *options, in_paddle=True)
    np.testing.assert_allclose(ours.losses[0], paddle.losses[0], rtol=1e-4)
    assert_same_steps(ours.optimizer(1), paddle.optimizer(1))

    options = "--resume", paddle.folder / "epoch_1", "--load", *paddle.saved
    resumed = Job(ours.task, ours.data, "from_paddle", *options)
    np.testing.assert_allclose(resumed.losses, paddle.losses[1:], rtol=1e-4)
    assert_same_steps(resumed.optimizer(2), paddle.optimizer(2))

    for reader, writer in ((paddle, ours), (resumed, paddle)):
        saved, exported = reader.found["others"]
        assert_same_predictions(saved, writer.found["trained"])
        assert_same_predictions(exported, writer.found["trained"])
