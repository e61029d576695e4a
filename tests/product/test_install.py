"""Installs the base package into a new environment, and uses it away from the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["*.whl", "*.tar.gz", "git"])
def test_demo_runs_and_the_kernels_are_found(source, request, tmp_path):
    """The wheel is compiled from the sdist. The others show that no compiler is needed."""
    compiled = source == "*.whl"
    if source != "git":
        (target,) = request.getfixturevalue("built").glob(source)
    elif (ROOT / ".git").exists():
        target = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    programs = tmp_path / "venv" / "bin"
    run(sys.executable, "-m", "venv", programs.parent)
    run(programs / "pip", "install", "--no-cache-dir", target, env=os.environ | {"CXX": "false"})

    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    environment |= {"GPUGRAPH_CUDA": "emulate", "GPUGRAPH_CACHE_DIR": str(tmp_path / "cache")}
    options = {"cwd": tmp_path, "env": environment}
    assert "53 batch norms folded" in run(
        programs / "gpugraph", "demo", "--place", "cpu", **options
    )
    report = " ".join(run(programs / "gpugraph", "doctor", **options).split())
    assert f"Kernel folder {programs.parent}" in report
    assert ("extension loaded" in report) == compiled
    assert "CUDAPlace(0) ok" in report
