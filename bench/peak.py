"""The peak memory of some work in a process of its own, over what the imports had taken."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gpugraph as gg
from bench import engines, workloads
from bench.workloads import Sizes, labelled

STATUS = Path("/proc/self/status")


def _memory(counter):
    return next(1024 * int(x.split()[1]) for x in STATUS.read_text().splitlines() if counter in x)


def resident():
    """The bytes that this process holds now."""
    if not STATUS.exists():
        pytest.skip("needs Linux's counters")
    return _memory("VmRSS")


def training(sizes, name="resnet50", batch=8, steps=2, compiled=False):
    model = workloads.untrained(name)
    step = workloads.training_step(model, labelled(sizes.images(batch)), "momentum", compiled)
    return [step() for _ in range(steps)]


def torch_training(sizes, weights, steps=2, fused=False):
    from bench import torch_cpu

    model = torch_cpu.classifier("resnet50", np.load(weights).values(), channels_last=True)
    step = torch_cpu.training_step(model, labelled(sizes.images(8)), "momentum", fused=fused)
    return [step() for _ in range(steps)]


def inference(sizes, name, batch):
    gg.compile(workloads.classifier(name)[1])(sizes.images(batch))


def chain(sizes, units, work):
    model, x = workloads.chain(units)
    if work == "backward":
        model(x).backward()
    else:
        gg.compile(model)(x)


def measure(threads, job, sizes, *arguments):
    """The bytes that a function of this module takes, and its result."""
    if not STATUS.exists():
        pytest.skip("needs Linux's counters")
    command = [sys.executable, "-m", "bench.peak", json.dumps([job, sizes, *arguments])]
    output = subprocess.check_output(command, cwd=engines.ROOT, env=engines.environment(threads))
    return json.loads(output)


def _main(job, sizes, *arguments):
    if job.startswith("torch"):
        # PyTorch's optimizers import its compiler at their first use.
        for module in ("bench.torch_cpu", "torch._dynamo"):
            importlib.import_module(module)
    with gg.guard(gg.CPUPlace()):
        before = _memory("VmRSS")
        result = globals()[job](Sizes(*sizes), *arguments)
    print(json.dumps([_memory("VmHWM") - before, result]))


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
