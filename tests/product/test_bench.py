"""Keeps the benchmarks working: one row of each kind, small, with the peers that are installed."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

#: The other rows differ from these in their parameters, or start many processes.
ROWS = (
    "threads1 and (compiled and mobilenet and batch1 or ppocr and rec or eager and mobilenet"
    " or train or small_add or fold and (whole or mobilenet)) and not (resnet or peak_memory)"
    " or length and compile or inspect or host_cost and add"
    " or compiled_step and threads1 and (mobilenet or lstm)"
    " or test_operators.py and threads1"
    " or sparse and threads1 and lazy and ids256"
    " or static and threads1 and (perceptron64 or lod_tagger32) or two_callers"
    " or loader and workers and side32 or test_files and static and load and perceptron"
    " or test_command and infer and mobilenet"
)


def test_quick_run(tmp_path):
    command = [sys.executable, "-m", "pytest", "bench", "--quick", "-k", ROWS]
    command += [f"--results={tmp_path}", f"--benchmark-storage={tmp_path}"]
    settings = {key: x for key, x in os.environ.items() if not key.startswith("PYTEST_XDIST")}
    subprocess.run(command, cwd=Path(__file__).parents[2], env=settings, check=True)
    rows = json.loads((tmp_path / "summary.json").read_text())["rows"]
    kinds = {row["name"].split("[")[0] for row in rows}
    assert kinds >= {"compiled", "eager", "train", "train_adam", "fold", "growth_with_length"}
    table = (tmp_path / "summary.md").read_text(encoding="utf-8")
    assert all(row["name"] in table for row in rows)


def test_the_image_has_what_the_benchmarks_import(tmp_path):
    root = Path(__file__).parents[2]
    for line in (root / ".dockerignore").read_text().splitlines():
        if line.startswith(("!bench", "!tests", "!pyproject")):
            source, target = root / line[1:], tmp_path / line[1:]
            target.parent.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if source.is_dir() else shutil.copy)(source, target)
    command = [sys.executable, "-m", "pytest", "bench", "--collect-only", "-q"]
    # An editable install would find the missing modules in the checkout.
    hide = f"import sys\nsys.path[:] = [x for x in sys.path if x != {str(root)!r}]\n"
    (tmp_path / "conftest.py").write_text(hide)
    subprocess.run(command, cwd=tmp_path, check=True)
