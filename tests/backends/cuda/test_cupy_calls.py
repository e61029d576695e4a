"""The one module that the emulator does not run, against each build of CuPy."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("build", ["cuda12", "cuda13"])
def test_every_call_fits_the_installed_cupy(build):
    if "GPUGRAPH_CUPY" not in os.environ:
        pytest.skip("GPUGRAPH_CUPY names no folder with CuPy's builds; `make test-slow` sets it")
    folder = Path(os.environ["GPUGRAPH_CUPY"], build).resolve()
    # No GPU may be seen, since the addresses are made up.
    variables = {
        "PYTHONPATH": os.pathsep.join([str(folder), *sys.path]),
        "CUDA_VISIBLE_DEVICES": "",
    }
    done = subprocess.run(
        [sys.executable, "-m", "tests.backends.cuda.cupy_calls"],
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout.strip()) == (0, str(folder)), done.stderr
