"""Our calls of cuDNN and cuBLASLt, against the real libraries and a described H100."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpugraph.backends.cuda.runtime.library import VARIABLE, VENDORS


@pytest.mark.slow
@pytest.mark.parametrize("vendor", VENDORS)
def test_the_library_takes_what_we_give_it_and_means_what_we_mean(vendor):
    if "GPUGRAPH_VENDORS" not in os.environ:
        pytest.skip("GPUGRAPH_VENDORS names no folder with the libraries; `make test-slow` sets it")
    if vendor == "cuBLASLt" and sys.version_info < (3, 11):
        pytest.skip("nvmath-python needs Python 3.11")
    folder = Path(os.environ["GPUGRAPH_VENDORS"]).resolve()
    # No GPU may be seen, since the addresses are the emulator's.
    variables = {
        "PYTHONPATH": os.pathsep.join([str(folder), *sys.path]),
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, folder.glob("nvidia/*/lib"))),
        "CUDA_VISIBLE_DEVICES": "",
        VARIABLE: "",
    }
    done = subprocess.run(
        [sys.executable, "-m", "tests.backends.cuda.real_libraries", vendor],
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout.strip()) == (0, "checked"), done.stderr[-4000:]
