"""The gradients of many slices of one tensor, which are joined before they are added."""

import numpy as np
import pytest

import gpugraph as gg
from gpugraph.fluid import layers as L
from tests.support import assert_close

S = np.s_
INDICES = {
    "steps": [S[:, i] for i in range(6)],
    "with gaps, out of order": [S[:, 4:5], S[:, 1:3]],
    "overlapping": [S[:, i : i + 4] for i in range(3)] * 3,
    "the same": [S[1:, 2:4]] * 2,
    "cells": [S[i, j] for i in range(4) for j in (0, 2, 3)],
    "of several axes": [S[1:], S[:, :2], S[:, 2:, 1], S[0, 0, 0]],
    "strided": [S[:, ::2], S[:, 1::2], S[:, ::-1], S[:, 5:], S[:, 2:2]],
}


@pytest.mark.parametrize("indices", INDICES.values(), ids=INDICES)
def test_slices_add_up(place, indices):
    values = np.random.RandomState(0).randn(4, 6, 3).astype("float32")
    x, curvature = gg.to_variable(values), np.zeros(values.shape)
    x.stop_gradient = False
    for weight, index in enumerate(indices, 1):
        curvature[index] += 2 * weight
    terms = [L.reduce_sum(L.square(x[index])) * weight for weight, index in enumerate(indices, 1)]
    (first,) = gg.fluid.dygraph.grad(L.sum([*terms, L.reduce_sum(x)]), x, create_graph=True)
    assert_close(first.numpy(), curvature * values + 1)
    first.backward()
    assert_close(x.gradient(), curvature)


def test_a_loop_over_steps_moves_each_element_a_few_times(on_cpu, monkeypatch):
    x, backend, sizes = gg.to_variable(np.ones((2, 200, 3), "float32")), gg.CPUPlace()._backend, []
    x.stop_gradient = False

    def counted(make):
        return lambda given, *rest, **options: (
            sizes.append(np.prod(getattr(given, "shape", given))) or make(given, *rest, **options)
        )

    for name in ("empty", "copy"):
        monkeypatch.setattr(backend, name, counted(getattr(backend, name)))
    L.sum([L.reduce_sum(x[:, i]) for i in range(200)]).backward()
    assert sum(sizes) < 10 * 1200
    assert (x.gradient() == 1).all()
