"""Every operator infers its shapes with free lengths, or declares that they depend on values."""

import numpy as np

import gpugraph as gg
from gpugraph.graph.program import run_op
from gpugraph.graph.shapes import Inference
from gpugraph.graph.symbolic import is_fixed
from gpugraph.ops.declare import OPERATORS
from tests.operators.test_samples import SAMPLES, each, traced
from tests.support import Net


def steps(program, arrays):
    """Each operator of a real run, with its inputs and its results by name."""
    found, place = [], gg.CPUPlace()

    def step(op, values):
        inputs = {name: values[name].detach() for name in op.input_arg_names}
        run_op(op, values)
        found.append((op, inputs, {name: values[name] for name in op.output_arg_names}))

    feeds = [gg.to_variable(array) for array in arrays]
    program._run(place, feeds, program._weights_on(place), step)
    return found


def mismatches(inference, results, axes):
    """Where inference and a real run disagree, and the results that have unknown lengths."""
    wrong, unknown = [], []
    for name, real in results.items():
        found = inference.values[name]
        if (found._dtype, len(found._shape)) != (real._dtype, len(real._shape)):
            wrong.append((name, found._dtype, found._shape, real._dtype, real._shape))
            continue
        for length, expected in zip(found._shape, real._shape, strict=True):
            try:
                if (value := inference.lengths.evaluate(length, axes)) != expected:
                    wrong.append((name, value, expected))
            except KeyError:
                unknown.append(name)
    return wrong, unknown


def check_with_a_free_batch(program, runs):
    """`runs` are lists of feeds. The lengths in which they differ are one free length."""
    inference = Inference()
    shapes = [[x.shape for x in run] for run in runs]
    inference.give("@batch", [-1], np.dtype(int))
    (batch,) = inference.shape("@batch")
    feeds = {
        name: [ns[0] if len(set(ns)) == 1 else batch for ns in zip(*seen, strict=True)]
        for name, *seen in zip(program.feed_names, *shapes, strict=True)
    }
    inference.start(program, feeds)
    for op in program.ops:
        inference.run(op, program._bindings(op))
    for run in runs:
        pairs = (
            p
            for x, s in zip(run, feeds.values(), strict=True)
            for p in zip(x.shape, s, strict=True)
        )
        size = next((n for n, length in pairs if not is_fixed(length)), 0)
        excused = False
        for op, _, results in steps(program, run):
            declared = OPERATORS[op.type]
            excused |= bool(declared.result or any(map(op.input, declared.overrides)))
            wrong, unknown = mismatches(inference, results, {"@batch": (size,)})
            assert not wrong, op
            assert excused or not unknown, op


def check_with_all_lengths_free(program, arrays):
    """As when a file states only ranks. A length of 1 stays, since it may decide a rank."""
    for op, inputs, results in steps(program, arrays):
        declared, inference = OPERATORS[op.type], Inference()
        sizes = {name for slot in declared.overrides for name in op.input(slot)}
        for name, x in inputs.items():
            stays = name in program._weights or name in sizes
            shape = [n if stays or n == 1 else -1 for n in x._shape]
            if op.type.endswith(("_nd", "_nd_add")) and name in op.input("Index"):
                shape[-1] = x._shape[-1]  # it decides the rank
            inference.give(name, shape, x._dtype)
        inference.run(op)
        wrong, _ = mismatches(inference, results, {n: x._shape for n, x in inputs.items()})
        assert not wrong, op


@each(SAMPLES)
def test_shapes_with_a_free_batch_are_those_of_real_runs(on_cpu, sample):
    check_with_a_free_batch(traced(sample), [sample.arrays(batch) for batch in (3, 5)])


@each(SAMPLES)
def test_shapes_with_every_length_free_are_those_of_a_real_run(on_cpu, sample):
    check_with_all_lengths_free(traced(sample), sample.arrays())


def test_either_of_two_free_lengths_may_be_broadcast(on_cpu):
    arrays = [np.ones(4, "float32") for _ in "ab"]
    program = gg.trace(Net(lambda net, a, b: a + b), [*map(gg.to_variable, arrays)], ["a", "b"])[1]
    inference = Inference.of(program, {"a": (-1,), "b": (-1,)})
    assert not any(inference.same(name, *program.fetch_names) for name in "ab")
