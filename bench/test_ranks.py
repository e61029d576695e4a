"""How data-parallel training scales, with one thread and one batch of 8 for each rank."""

import os
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from bench import engines

SPEEDUP = 1.7


def step_seconds(ranks, side, steps):
    script = Path(__file__).with_name("rank_steps.py")
    launch = [sys.executable, "-m", "gpugraph", "launch", "-n", str(ranks), "--place", "cpu"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    printed = subprocess.check_output([*launch, script, str(side), str(steps)], env=environment)
    return [float(word) for word in printed.split()]


def test_two_ranks(record, sizes, pytestconfig):
    """The time for an image of ResNet-18, so the ratio is 0.5 at best."""
    if not engines.installed("mpi4py"):
        pytest.skip("needs the mpi extra")
    rounds, steps = (1, 1) if pytestconfig.option.quick else (3, 5)
    times = {1: [], 2: []}
    for _ in range(rounds):
        for ranks, each in times.items():
            each += step_seconds(ranks, sizes.side, steps)
    one, two = (statistics.median(each) / (8 * ranks) for ranks, each in times.items())
    record(two, {"one rank": one}, round(1 / SPEEDUP, 3))
