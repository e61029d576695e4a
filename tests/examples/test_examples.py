"""From equal weights and inputs, each example has the losses that it has on Paddle 1.8.5."""

import os

import numpy as np
import pytest

from tests.examples import harness


def assert_follows_the_recording(python, name, folder):
    expected = harness.recorded(name)
    assert max(map(len, expected.values())) >= 20
    for arguments, losses in harness.losses(python, name, folder).items():
        np.testing.assert_allclose(losses, expected[arguments], 0, 1e-3, err_msg=arguments)


@pytest.mark.parametrize("name", harness.NAMES)
def test_on_the_cpu(name, tmp_path):
    assert_follows_the_recording(harness.gpugraph("cpu"), name, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", harness.NAMES)
def test_on_cuda(name, cuda, tmp_path):
    assert_follows_the_recording(harness.gpugraph("cuda:0"), name, tmp_path)


def paddle_for(name):
    if not (python := os.environ.get("PADDLE_PYTHON")):
        pytest.skip("needs a Python with Paddle 1.8.5")
    if name == "finetuning":
        paddlex = os.environ.get("GPUGRAPH_PADDLEX_37") or pytest.skip("needs PaddleX for Paddle")
        return ["env", f"PYTHONPATH={paddlex}", python]
    return [python]


@pytest.mark.slow
@pytest.mark.parametrize("name", harness.NAMES)
def test_recordings_are_what_paddle_gives(name, tmp_path):
    assert_follows_the_recording(paddle_for(name), name, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("writer", ["gpugraph", "Paddle"])
@pytest.mark.parametrize("name", ["clicks", "detector", "finetuning", "tagger", "translator"])
def test_each_takes_the_checkpoints_and_exports_of_the_other(name, writer, tmp_path):
    both = [harness.gpugraph("cpu"), paddle_for(name)]
    write, read = both if writer == "gpugraph" else both[::-1]
    (start, _), (resume, expected) = harness.recorded(name).items()
    _, said = harness.run(write, name, f"{start} --export exported", tmp_path)
    losses, heard = harness.run(read, name, f"{resume} --export exported", tmp_path)
    np.testing.assert_allclose(losses, expected, 0, 1e-3)
    # An example's last line shows what the exported model gave.
    assert heard.splitlines()[-1] == said.splitlines()[-1]
