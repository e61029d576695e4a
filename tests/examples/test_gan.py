"""Paddle 1.8.5 cannot run the GAN, so its penalty is checked against NumPy in float64."""

import runpy
import sys

import numpy as np
import pytest

import gpugraph as gg
from tests.examples import harness
from tests.support import assert_close, normal

SMALL = "--steps 5 --width 8 --batch-size 8"


def penalty(points, w1, b1, w2, b2, w3, b3):
    """The example's, with the critic's slopes worked out by hand."""
    hidden = np.tanh(points @ w1 + b1)
    slopes = ((w3.T * (hidden @ w2 + b2 > 0)) @ w2.T * (1 - hidden**2)) @ w1.T
    return np.mean((np.linalg.norm(slopes, axis=1) - 1) ** 2)


def test_the_penalty_and_its_gradients(place, monkeypatch):
    monkeypatch.setitem(sys.modules, "paddle", gg)
    monkeypatch.setitem(sys.modules, "paddle.fluid", gg.fluid)
    gan = runpy.run_path(str(harness.EXAMPLES / "gan.py"))
    critic, points = gan["perceptron"](2, 8, 1), normal(8, 2)
    loss = gan["gradient_penalty"](critic, gg.to_variable(points))
    loss.backward()
    weights = [p.numpy().astype(np.float64) for p in critic.parameters()]
    assert float(loss) == pytest.approx(penalty(points, *weights), rel=1e-5)
    for which in (0, 1, 2, 4):  # the slopes do not depend on the last two biases
        weight, differences = weights[which], np.zeros_like(weights[which])
        for index in np.ndindex(weight.shape):
            for shift, sign in ((1e-6, 1), (-2e-6, -1), (1e-6, 0)):
                weight[index] += shift
                differences[index] += sign * penalty(points, *weights) / 2e-6
        assert_close(critic.parameters()[which].gradient(), differences)


@pytest.mark.slow
def test_it_learns_the_whole_ring(tmp_path):
    _, printed = harness.run(harness.gpugraph("cpu"), "gan", "", tmp_path)
    on_the_ring, emptiest = (float(line.split()[-1]) for line in printed.splitlines()[-2:])
    assert on_the_ring > 0.75
    assert emptiest > 0.04


@pytest.mark.slow
def test_cuda_has_the_losses_of_the_cpu(cuda, tmp_path):
    ours, cpu = (
        harness.run(harness.gpugraph(p), "gan", SMALL, tmp_path) for p in ("cuda:0", "cpu")
    )
    assert len(cpu[0]) == 20
    np.testing.assert_allclose(ours[0], cpu[0], 0, 1e-3)
