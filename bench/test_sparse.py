"""A whole step on a sparse table of 500,000 x 64, against Paddle 1.8.5 if PADDLE_PYTHON has it."""

import os
from contextlib import closing

import numpy as np
import pytest

import gpugraph as gg
from bench import engines
from bench.sparse_step import BATCHES, OPTIMIZERS, training_step

pytestmark = pytest.mark.filterwarnings("error::gpugraph.errors.PerformanceWarning")


@pytest.fixture
def peers(threads):
    if not (python := os.environ.get("PADDLE_PYTHON")):
        yield {}
        return
    with closing(engines.Worker(python, "bench.sparse_step", threads)) as worker:
        yield {"Paddle 1.8.5": worker}


@pytest.mark.parametrize("way", ["eager", "compiled"])
@pytest.mark.parametrize("count", [256, 4096], ids="ids{}".format)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_sparse(race, peers, pytestconfig, name, count, way):
    settings = name, 5000 if pytestconfig.option.quick else 500_000, count
    prepare = gg.compile_step if way == "compiled" else lambda step: step
    ours = training_step(gg.fluid, *settings, prepare)
    # The second round meets the rows that the first has stepped.
    losses = [ours() for _ in range(BATCHES + 1)]
    assert losses[-1] < losses[0]
    for peer in peers.values():
        peer.ask("load", *settings)
        np.testing.assert_allclose(losses, [peer() for _ in losses], 1e-4)
    race(ours, peers, 1)
