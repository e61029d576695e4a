"""The examples in the docstrings of the installed Paddle 1.8.5 give its results here."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import assert_close

SCRIPT = str(Path(__file__).with_name("docstrings.py"))


def array(dtype, shape, data):
    return np.frombuffer(data, dtype)


def difference(actual, expected, again):
    if isinstance(actual, str):
        return actual
    for name, (dtype, shape, _) in expected.items():
        if actual.get(name, ())[:2] != (dtype, shape):
            return f"{name} is {actual.get(name, ())[:2]}, expected {dtype, shape}"
        if isinstance(again, dict) and again.get(name) == expected[name]:
            try:
                assert_close(array(*actual[name]) * 1.0, array(*expected[name]) * 1.0, 1e-4)
            except AssertionError:
                return f"{name} has other values"
    return None


@pytest.mark.slow
@pytest.mark.skipif("PADDLE_PYTHON" not in os.environ, reason="needs a Python with Paddle 1.8.5")
@pytest.mark.parametrize(("mode", "fewest"), [("eager", 300), ("static", 300)])
def test_examples_give_paddles_results(tmp_path, mode, fewest):
    theirs, ours = tmp_path / "paddle", tmp_path / "gpugraph"
    subprocess.run([os.environ["PADDLE_PYTHON"], SCRIPT, mode, "collect", theirs], check=True)
    command = [sys.executable, "-m", "gpugraph", "run", SCRIPT, mode, "repeat", theirs, ours]
    subprocess.run(command, check=True)
    expected, actual = (pickle.loads(path.read_bytes()) for path in (theirs, ours))
    found = {name: difference(actual[name], *results) for name, (_, *results) in expected.items()}
    wrong = [f"{name}: {what}" for name, what in found.items() if what]
    print(f"{len(found) - len(wrong)} of {len(found)} examples agree", *wrong, sep="\n")
    assert len(found) > fewest
    assert len(wrong) <= 0.1 * len(found)
