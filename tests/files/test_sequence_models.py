"""Models with LoD operators, from real Paddle 1.8.5 and back to it."""

import subprocess

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid
from tests.files.test_imported_models import HERE, exported, setting  # noqa: F401
from tests.paddle import recordings
from tests.paddle.scenarios._lod import described, feed_of
from tests.paddle.scenarios.lod_sequences import CASES

SCRIPT = "export_classic_sequences.py"


def expected(name):
    found = recordings.arrays("lod_sequences", name)
    return {key: values for key, values in found.items() if key.startswith("out")}


@pytest.fixture(scope="module")
def models(exported):  # noqa: F811
    return exported(SCRIPT, "PADDLE_PYTHON")


@pytest.fixture(scope="module")
def saved_again(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    for name in CASES:
        gg.load_program(models / name).save(folder / name)
    command = [setting("PADDLE_PYTHON"), HERE / SCRIPT, "--run", folder]
    subprocess.run(command, check=True, capture_output=True)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_loaded(models, name):
    program, place = gg.load_program(models / name), fluid.CPUPlace()
    feed = feed_of(fluid, CASES[name][1], place)
    found = fluid.Executor(place).run(program, feed, program.fetch_names, return_numpy=False)
    recordings.assert_same(described(found), expected(name))


@pytest.mark.parametrize("name", CASES)
def test_saved_for_paddle(saved_again, name):
    with np.load(saved_again / name / "results.npz") as found:
        recordings.assert_same(dict(found), expected(name))
