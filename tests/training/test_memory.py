"""Nothing piles up from step to step, and nothing waits for the cycle collector."""

import gc
import tracemalloc

import numpy as np
import pytest

import gpugraph as gg
from gpugraph import fluid
from gpugraph.core.modes import state
from gpugraph.fluid import dygraph as D
from gpugraph.fluid import layers as L
from tests.support import Net


def forward(net, ids):
    x = L.reshape(net.table(ids), [4, 2, 3, 3])
    return L.mean(L.square(net.head(L.dropout(L.flatten(net.norm(net.conv(x))), 0.1))))


def held():
    """The bytes in use, the objects alive, and the size of the tables of names."""
    names = state.names
    counts = len(gc.get_objects()), len(names.ids), len(names.parameters)
    gc.collect()  # empties Python's free lists, which take thousands of steps to fill
    return np.array([tracemalloc.get_traced_memory()[0], *counts])


@pytest.mark.parametrize("training", [pytest.param(True, marks=pytest.mark.slow), False])
def test_memory_is_flat_over_a_thousand_steps(on_cpu, training):
    net = Net(
        forward,
        table=D.Embedding([5, 18], is_sparse=True),
        conv=D.Conv2D(2, 2, 3),
        norm=D.BatchNorm(2, act="relu"),
        head=D.Linear(2, 1),
    )
    clip = fluid.clip.GradientClipByGlobalNorm(1.0)
    optimizer = fluid.optimizer.Adam(L.noam_decay(64, 100), grad_clip=clip)

    def run(steps):
        for _ in range(steps):
            loss = net(gg.to_variable(np.arange(4)))
            assert loss.name
            if training:
                loss.backward()
                optimizer.minimize(loss)
                net.clear_gradients()
        return held()

    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        # A table that earlier tests have filled counts as new when Python rebuilds it, but only
        # once. What piles up does so in both stretches.
        size, objects, *names = np.diff([run(50), run(1000), run(1000)], axis=0).min(0)
    finally:
        tracemalloc.stop()
        gc.enable()
    # One more of the smallest Python objects in each step would be 16,000 bytes.
    assert size < 16_000
    assert objects < 50
    assert names == [0, 0]
