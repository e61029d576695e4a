"""Checkpoints and inference models of static graphs, within gpugraph and with Paddle 1.8.5."""

import os
import subprocess

import pytest

from gpugraph import fluid
from tests.static import exchange

cases = pytest.mark.parametrize("name", exchange.CASES)


def in_paddle(step, folder):
    python = os.environ.get("PADDLE_PYTHON") or pytest.skip("PADDLE_PYTHON is not set")
    command = [python, exchange.__file__, step, str(folder)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.fixture(scope="module")
def written_by_paddle(tmp_path_factory):
    in_paddle("write", folder := tmp_path_factory.mktemp("paddle"))
    return folder


@pytest.mark.parametrize("name", ["images", "words", "branches", "adam"])
def test_training_goes_on_from_each_form(session, name, tmp_path):
    exchange.write(fluid, session.place, name, tmp_path)
    exchange.read(fluid, session.place, name, tmp_path)


@pytest.mark.slow
@cases
def test_we_go_on_from_paddle(session, name, written_by_paddle):
    exchange.read(fluid, session.place, name, written_by_paddle / name)


@pytest.mark.slow
def test_paddle_goes_on_from_us(tmp_path):
    for name in exchange.CASES:
        exchange.write(fluid, fluid.CPUPlace(), name, tmp_path / name)
    in_paddle("read", tmp_path)
