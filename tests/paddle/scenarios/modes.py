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


def switched_names(paddle):
    names = paddle.fluid.unique_name
    names.generate("fc")
    before = names.switch()
    fresh = names.generate("fc")
    names.switch(*(before if isinstance(before, tuple) else [before]))
    return {"names": [fresh, names.generate("fc")]}


def enabling_and_disabling(paddle):
    fluid = paddle.fluid

    @fluid.dygraph.base.switch_to_static_graph
    def modes():
        seen = [fluid.in_dygraph_mode()]
        for switch in (fluid.enable_imperative, fluid.disable_imperative):
            switch()
            seen.append(fluid.in_dygraph_mode())
        for switch in (fluid.enable_dygraph, fluid.disable_dygraph):
            switch()
            seen.append(fluid.in_dygraph_mode())
        return seen

    return {"modes": modes()}


def backward_strategy(paddle):
    D = paddle.fluid.dygraph
    x = D.to_variable(np.array([1.0, 2.0], "float32"))
    x.stop_gradient = False
    strategy = D.BackwardStrategy()
    default, strategy.sort_sum_gradient = strategy.sort_sum_gradient, True
    (x * x + x).backward(strategy)
    return {"default": default, "x": x.gradient()}


def results_that_pass_no_gradient(paddle):
    L, found = paddle.fluid.layers, {}
    for stop in (False, True):
        x = paddle.fluid.dygraph.to_variable(np.float32([2.5]))
        x.stop_gradient = stop
        results = L.ones_like(x), L.zeros_like(x), x % 2, L.clip_by_norm(x, 1.0), L.topk(x, 1)[0]
        results += (L.increment(x, in_place=False),)
        found[str(stop)] = [result.stop_gradient for result in results]
    return found


def assigning_into_a_tensor_that_stops_gradients(paddle):
    L, found = paddle.fluid.layers, {}

    def fed(stop=None):
        x = paddle.fluid.dygraph.to_variable(np.float32([2, 3]))
        if stop is not None:
            x.stop_gradient = stop
        return x

    targets = {
        "zeros": L.zeros([2], "float32"),
        "zeros_like": L.zeros_like(fed()),
        "batch_size_like": L.fill_constant_batch_size_like(fed(), [2], "float32", 1),
        "global": L.create_global_var([2], 1.0, "float32"),
        "fed": fed(),
        "stopped": fed(True),
        "flowing": fed(False),
    }
    for name, target in targets.items():
        x = fed(False)
        L.assign(x, target)
        L.reduce_sum(target * x).backward()
        found[name] = [*x.gradient(), target.stop_gradient]
    return found
