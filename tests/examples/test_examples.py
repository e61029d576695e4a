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


@pytest.mark.slow
@pytest.mark.skipif("PADDLE_PYTHON" not in os.environ, reason="needs a Python with Paddle 1.8.5")
@pytest.mark.parametrize("name", harness.NAMES)
def test_recordings_are_what_paddle_gives(name, tmp_path):
    assert_follows_the_recording([os.environ["PADDLE_PYTHON"]], name, tmp_path)
