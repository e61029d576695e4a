"""Runs a function of `fluid.layers` on inputs with a LoD, in a static graph.

An input is an array, or a tuple of an array and the lengths of its sequences, level by level.
"""

import numpy as np


def split(given):
    return (given[0], list(given[1:])) if isinstance(given, tuple) else (given, [])


def feed_of(fluid, inputs, place):
    return {
        "in" + str(i): fluid.create_lod_tensor(array, levels, place) if levels else array
        for i, (array, levels) in enumerate(map(split, inputs))
    }


def built(fluid, build, inputs):
    """The variables of the inputs, and the outputs."""
    variables = []
    for i, (array, levels) in enumerate(map(split, inputs)):
        x = fluid.data("in" + str(i), [-1, *array.shape[1:]], str(array.dtype), len(levels))
        x.stop_gradient = array.dtype.kind != "f"
        variables.append(x)
    return variables, fluid.layers.utils.flatten(build(fluid.layers, *variables))


def described(tensors):
    """The values and LoDs of some fetched outputs."""
    found = {}
    for i, tensor in enumerate(tensors):
        key = "out" + str(i)
        found[key] = np.array(tensor)
        found.update({key + " lod " + str(k): np.array(x) for k, x in enumerate(tensor.lod())})
    return found


def results(fluid, session, build, inputs, gradients, runs=1):
    """`gradients` is the number of outputs that the loss takes."""
    (variables, outputs), names = built(fluid, build, inputs), []
    if gradients:
        terms = [fluid.layers.reduce_sum(fluid.layers.sin(x + 1)) for x in outputs[:gradients]]
        fluid.backward.append_backward(sum(terms[1:], terms[0]))
        block = fluid.default_main_program().global_block()
        names = [x.name + "@GRAD" for x in variables + block.all_parameters()]
        names = [name for name in names if block.has_var(name)]
    session.start()
    for _ in range(runs):
        feed = feed_of(fluid, inputs, session.place)
        fetched = session.run(feed, outputs + names, return_numpy=False)
    found = described(fetched[: len(outputs)])
    found.update({name: np.array(fetched[len(outputs) + i]) for i, name in enumerate(names)})
    found["stems"] = np.array([out.name.partition(".")[0] for out in outputs])
    return found
