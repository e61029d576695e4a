"""What folding batch norms costs, against a loop in NumPy, and what it gains."""

import numpy as np
import pytest

import gpugraph as gg
from bench.workloads import agree, classifier
from gpugraph.backends.base import Fold
from tests.support import assert_close

EPSILON = 1e-5


def units_of(name):
    """Each filter, with the scale, offset, mean and variance of the batch norm after it."""
    model, program = classifier(name)
    arrays = {parameter.name: parameter.numpy() for parameter in model.parameters()}
    filters = {
        op.output_arg_names[0]: op.input("Filter") for op in program.ops if op.type == "conv2d"
    }
    slots = ("Scale", "Bias", "Mean", "Variance")
    return [
        [arrays[key] for (key,) in (filters[op.input("X")[0]], *map(op.input, slots))]
        for op in program.ops
        if op.type == "batch_norm"
    ]


def in_numpy(units):
    """PaddleX's way, a layer at a time, and then each factor multiplied into its filter."""
    folded = []
    for weight, scale, offset, mean, variance in units:
        factor = scale / np.sqrt(variance + EPSILON)
        folded.append((weight * factor[:, None, None, None], offset - mean * factor))
    return folded


@pytest.mark.parametrize("part", ["arithmetic", "whole"])
def test_fold(race, part, threads):
    """Of ResNet-50. The whole of `fuse_bn` also matches and rewrites the graph."""
    units, backend = units_of("resnet50"), gg.CPUPlace()._backend
    folds = [Fold(w, (1, 1, len(w), w[0].size), None, *rest, EPSILON) for w, *rest in units]
    for ours, theirs in zip(backend.fold_batch_norms(folds), in_numpy(units), strict=True):
        for array, expected in zip(ours, theirs, strict=True):
            assert_close(array, expected)
    _, program = classifier("resnet50")
    assert len(gg.fuse_bn(program)[1].folded) == len(units)
    runs = {
        "arithmetic": lambda: backend.fold_batch_norms(folds),
        "whole": lambda: gg.fuse_bn(program),
    }
    race(runs[part], {"a NumPy loop": lambda: in_numpy(units)}, 0.7)


@pytest.mark.parametrize("name", ["resnet50", "mobilenet_v2"])
def test_gain_from_folding(race, sizes, name, threads):
    """For a Program that runs an operator at a time."""
    x, (_, program) = sizes.images(1), classifier(name)
    ours, unfolded, compiled = (
        gg.no_grad(lambda run=run: run(x).numpy())
        for run in (gg.fuse_bn(program)[0], program, gg.compile(program))
    )
    peers, also = {"unfolded": unfolded}, {"compiled": compiled}
    agree(ours, peers | also)
    race(ours, peers, also=also)
