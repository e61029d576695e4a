"""Builds a sample as a static graph, on either framework. Python 3.7 syntax."""

import contextlib

import numpy as np

from tests.operators.samples.record import N


@contextlib.contextmanager
def built(fluid, sample, free):
    """The inputs and outputs in fresh default programs. If `free`, the batch is declared as -1."""
    programs = fluid.program_guard(fluid.Program(), fluid.Program())
    with programs, fluid.unique_name.guard(), fluid.scope_guard(fluid.Scope()):
        inputs = []
        for i, (spec, array) in enumerate(zip(sample.inputs, sample.arrays())):
            shape = list(array.shape)
            for axis, n in enumerate(spec.shape):
                shape[axis] = -1 if free and n == N else shape[axis]
            inputs.append(fluid.data("in" + str(i), shape, array.dtype.name))
            inputs[-1].stop_gradient = not spec.differentiable
        yield inputs, sample.outputs(fluid, inputs)


def description(fluid, sample):
    """What is known before a run."""
    with built(fluid, sample, False) as (_, outputs):
        found = {
            "names": [out.name for out in outputs],
            "shapes": [list(out.shape) for out in outputs],
            "stops": [bool(out.stop_gradient) for out in outputs],
        }
    with built(fluid, sample, True) as (_, outputs):
        return dict(found, free=[list(out.shape) for out in outputs])


def descriptions(fluid, samples):
    """Of those that the framework can build."""
    found = {}
    for sample in samples:
        with contextlib.suppress(Exception):
            found[sample.name] = description(fluid, sample)
    return found


def results(fluid, sample, place, free, shapes):
    """The third run's, like `Sample.results`. An output with one of `shapes` is differentiated."""
    with built(fluid, sample, free) as (inputs, outputs):
        fetches = {"out" + str(i): out for i, out in enumerate(outputs)}
        random, terms = sample.random("weights"), []
        for out, shape in zip(outputs, shapes):
            dtype = fluid.data_feeder.convert_dtype(out.dtype)
            if dtype.startswith("float") and shape is not None:
                out.stop_gradient = False
                weights = fluid.layers.assign(np.asarray(random.uniform(0.5, 1.5, shape), dtype))
                terms.append(fluid.layers.reduce_sum(out * weights))
        if terms and sample.paddle_gradient:
            for i, grad in enumerate(fluid.gradients(terms, inputs)):
                if grad is not None:
                    fetches["grad" + str(i)] = grad
        executor = fluid.Executor(place)
        executor.run(fluid.default_startup_program())
        for _ in range(3):
            feed = {x.name: array for x, array in zip(inputs, sample.arrays())}
            found = executor.run(feed=feed, fetch_list=list(fetches.values()), return_numpy=False)
        return {name: np.array(value) for name, value in zip(fetches, found)}
