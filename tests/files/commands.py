"""Runs the commands in this process, and checks what they leave."""

import io
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np

from gpugraph.cli import main

GOLDEN = Path(__file__).parents[1] / "golden"


def _run(arguments):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = main([str(argument) for argument in arguments])
    return status, out.getvalue(), err.getvalue()


def succeeds(*arguments):
    status, out, err = _run(arguments)
    assert status == 0, err
    assert "\r" not in err, "a progress bar outside a terminal"
    return out


def fails(*arguments):
    """The message, which must be that of one of our own errors."""
    status, out, err = _run(arguments)
    assert (status, out) == (1, ""), arguments
    assert err.count("gpugraph: error: ") == 1
    assert "--traceback" not in err
    return err


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def assert_outputs(path, expected):
    found, wanted = dict(np.load(path)), dict(np.load(expected))
    assert list(found) == sorted(wanted)
    for key, array in wanted.items():
        assert (found[key].shape, found[key].dtype) == (array.shape, array.dtype)
        np.testing.assert_allclose(found[key], array, rtol=1e-4, atol=1e-5)
