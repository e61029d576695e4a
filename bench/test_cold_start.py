"""What NVRTC costs a first run, beside compiling one kernel at a time. It needs no GPU."""

import subprocess
import sys

import pytest

from bench import engines

pytest.importorskip("cuda.bindings.nvrtc")

CASES = {
    "inference": "resnet50 compiled, batch 1, float16",
    "training": "resnet50 compiled step, batch 256, bfloat16",
}


def seconds(*arguments):
    command = [sys.executable, "-m", "bench.cold_start", *arguments]
    return float(subprocess.check_output(command, cwd=engines.ROOT).split()[0])


@pytest.mark.parametrize("work", CASES)
def test_cold_nvrtc_resnet50(record, pytestconfig, work):
    if pytestconfig.option.quick:
        pytest.skip("it has no small size")
    record(seconds(CASES[work]), {"one kernel at a time": seconds(CASES[work], "0")}, 0.5)
