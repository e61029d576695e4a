"""Recurrent layers that run in planned chunks, against the same cells step by step in float64."""

import numpy as np
import pytest

from gpugraph import fluid
from gpugraph.backends import trellis
from gpugraph.core.lod import from_lengths, with_lod
from gpugraph.graph import chunks
from gpugraph.graph.executable import Plan
from gpugraph.ops.sequence import crf_ctc, lod_recurrent
from gpugraph.primitives import scan

WIDTH = 3
LAYERS = {
    "gru": (lambda x, h, w: lod_recurrent.gru(x, h, w, is_reverse=True), 3, [(WIDTH, 3 * WIDTH)]),
    "lstm": (
        lambda x, h, w, b: lod_recurrent.lstm(x, h, h, w, b)[0],
        4,
        [(WIDTH, 4 * WIDTH), (1, 7 * WIDTH)],
    ),
    "lstmp": (
        lambda x, h, w, p, b: lod_recurrent.lstmp(x, h, h, w, p, b, cell_clip=0.8)[0],
        4,
        [(WIDTH, 4 * WIDTH), (WIDTH, WIDTH), (1, 7 * WIDTH)],
    ),
    "crf": (
        lambda x, h, t: crf_ctc.linear_chain_crf(x, t, fluid.layers.argmin(x, 1))[-1] * h,
        1,
        [(WIDTH + 2, WIDTH)],
    ),
}


def outcome(name, lengths, dtype):
    layer, gates, weights = LAYERS[name]
    random = np.random.RandomState(sum(lengths))
    shapes = [(sum(lengths), gates * WIDTH), (len(lengths), WIDTH), *weights]
    inputs = [fluid.dygraph.to_variable(random.uniform(-1, 1, s).astype(dtype)) for s in shapes]
    for x in inputs:
        x.stop_gradient = False
    with_lod(inputs[0], from_lengths(lengths))
    out = layer(*inputs)
    return [x.numpy() for x in (out, *fluid.dygraph.grad(out * out, inputs))]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("lengths", [[5], [0, 3, 21, 1, 17, 9], [6] * 9], ids=str)
def test_chunks_give_what_steps_do(place, monkeypatch, name, lengths):
    monkeypatch.setattr(trellis, "suits", lambda *_: False)  # as for a CRF with many tags
    monkeypatch.setattr(chunks, "_plans", chunks._Plans())
    found = [outcome(name, lengths, "float32") for _ in range(3)]
    assert any(isinstance(plan, Plan) for plan in chunks._plans.by_key.values())
    monkeypatch.setattr(scan.Hooks, "replayed", None)
    expected = outcome(name, lengths, "float64")
    for results in (found[0], found[-1]):
        for a, b in zip(results, expected, strict=True):
            np.testing.assert_allclose(a, b, rtol=0, atol=2e-5 * max(abs(b).max(), 1))


def test_a_second_derivative_passes_through_chunks(on_cpu, monkeypatch):
    def curvature():
        random = np.random.RandomState(0)
        x, w = (fluid.dygraph.to_variable(random.randn(*s)) for s in [(9, 6), (2, 6)])
        x.stop_gradient = False
        out = lod_recurrent.gru(with_lod(x, from_lengths([6, 3])), None, w)
        (slope,) = fluid.dygraph.grad(out * out, x, create_graph=True)
        return fluid.dygraph.grad(slope * slope, x)[0].numpy()

    chunked = curvature()
    monkeypatch.setattr(scan.Hooks, "replayed", None)
    np.testing.assert_allclose(chunked, curvature(), rtol=1e-9)
