"""Runs the CPU kernels' tests on an extension built with sanitizers: see `make test-sanitizers`."""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

import pytest

NAME = "gpugraph.backends.cpu._native"
#: Tests outside this folder, of kernels or of paths through them that it has no test of.
OTHERS = ["operators/test_paths.py", "operators/test_large_inputs.py", "backends/test_movement.py"]

if __name__ == "__main__":
    folder, *options = sys.argv[1:]
    spec = importlib.machinery.PathFinder.find_spec(NAME, [folder])
    if spec is None or b"__asan_init" not in Path(spec.origin).read_bytes():
        sys.exit(f"{folder} holds no extension that was built with AddressSanitizer")
    sys.modules[NAME] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[NAME])
    os.environ.pop("LD_PRELOAD", None)  # child processes import the ordinary extension
    here = Path(__file__).parent
    # A sanitizer's report goes straight to the file descriptor, and ends the process.
    options += ["--capture=sys", f"--ignore={here / 'test_setup.py'}"]
    others = [str(here.parents[1] / name) for name in OTHERS]
    sys.exit(pytest.main([str(here), *others, "-k", "not cuda", *options]))
