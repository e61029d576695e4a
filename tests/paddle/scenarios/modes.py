"""Guards, generated names and gradients."""

import numpy as np


def generated_names(paddle):
    names = paddle.fluid.unique_name
    found = [names.generate("fc"), names.generate("fc")]
    with names.guard("inner_"):
        found.append(names.generate("fc"))
    return {"names": [*found, names.generate("fc")]}


def gradient_of_a_gradient(paddle):
    D = paddle.fluid.dygraph
    x = D.to_variable(np.array([1.0, 2.0], "float32"))
    x.stop_gradient = False
    (slope,) = D.grad(x * x, x, create_graph=True)
    (slope * x).backward()
    return {"slope": slope, "second": x.gradient()}
