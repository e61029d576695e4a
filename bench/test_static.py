"""A training step of a static program, against Paddle 1.8.5's Executor if PADDLE_PYTHON has it."""

import gc
import os
from contextlib import closing

import numpy as np
import pytest

import gpugraph as gg
from bench import engines, peak
from bench.static_step import training_step
from gpugraph.core.modes import switch_to_static_graph

#: Each program with its size, and with that of a quick run.
PROGRAMS = [
    ("perceptron", 64, 16),
    ("perceptron", 1024, 32),
    ("lenet", 64, 2),
    ("resnet18", 112, 32),
    ("encoder", 64, 32),
    ("encoder", 256, 64),
    ("lod_convolution", 128, 8),
    ("lod_lstm", 32, 8),
    ("lod_lstm", 128, 16),
    ("lod_tagger", 32, 8),
    ("lod_tagger", 128, 16),
    ("clicks_adagrad", 1_000_000, 1000),
    ("clicks_adam", 1_000_000, 1000),
]
build = switch_to_static_graph(training_step)


@pytest.fixture
def peers(threads):
    if not (python := os.environ.get("PADDLE_PYTHON")):
        yield {}
        return
    with closing(engines.Worker(python, "bench.static_step", threads)) as worker:
        yield {"Paddle 1.8.5": worker}


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: f"{program[0]}{program[1]}")
def test_static(race, peers, pytestconfig, program):
    name, size = program[0], program[2 if pytestconfig.option.quick else 1]
    ours = build(gg.fluid, name, size)
    # On the CPU, Paddle loses the gradients of three of an LSTM's gates if 8 divides its width.
    losses = [ours() for _ in range(1 if name == "lod_lstm" else 3)]
    for peer in peers.values():
        peer.ask("load", name, size)
        np.testing.assert_allclose(losses, [peer() for _ in losses], 1e-3)
    if name.startswith("lod") and not pytestconfig.option.quick:
        for _ in range(100):  # after which nearly every chunk of a recurrence has its plan
            ours()
    race(ours, peers, 1)


@pytest.mark.parametrize("threads", [2], ids=["threads2"], indirect=True)
@pytest.mark.parametrize("name", ["encoder", "lod_tagger"])
def test_static_memory(record, pytestconfig, threads, name):
    """What the process holds after 1,000 more steps, against what it held after the first 100."""
    step, scale = build(gg.fluid, name, 32), 1 if pytestconfig.option.quick else 100

    def held(steps):
        for _ in range(steps):
            step()
        gc.collect()
        return peak.resident()

    early = held(scale)
    record(held(10 * scale), {"after 100 steps": early}, 1.05, unit="B")
