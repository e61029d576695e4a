"""Steps on a sparse table, where rows that were looked up differ from rows that are not zero."""

import numpy as np

#: Ids, and the gradient of each. Row 1 is looked up for nothing, and then a step has no lookup.
_STEPS = [([3, 1, 3], [1, 2, 3]), ([1, 0, 3], [0, 1, 1]), None, ([4, 1], [-3, 1])]


def _trained(fluid, make):
    start = fluid.initializer.NumpyArrayInitializer(np.linspace(-1, 1, 10, dtype="f").reshape(5, 2))
    table = fluid.dygraph.Embedding([5, 2], is_sparse=True, param_attr=start)
    optimizer, weights = make(table.parameters()), []
    for step in _STEPS:
        if step:
            ids, slopes = np.array(step[0], "int64"), np.outer(step[1], [1, 0.5]).astype("float32")
            rows = table(fluid.dygraph.to_variable(ids))
            loss = fluid.layers.reduce_sum(rows * fluid.dygraph.to_variable(slopes))
            loss.backward()
        optimizer.minimize(loss)
        table.clear_gradients()
        weights.append(table.weight.numpy())
    return np.stack(weights)


def rules(paddle):
    fluid, M = paddle.fluid, paddle.fluid.optimizer
    makers = {
        "sgd": lambda p: M.SGD(0.1, p),
        "adagrad": lambda p: M.Adagrad(0.1, parameter_list=p, initial_accumulator_value=0.3),
        "adagrad without epsilon": lambda p: M.Adagrad(0.1, 0.0, parameter_list=p),
        "adam": lambda p: M.Adam(0.1, parameter_list=p),
        "lazy adam": lambda p: M.Adam(0.1, parameter_list=p, lazy_mode=True),
    }
    return {name: _trained(fluid, make) for name, make in makers.items()}


def clips(paddle):
    fluid, M = paddle.fluid, paddle.fluid.optimizer
    limits = {
        "value": fluid.clip.GradientClipByValue(2.5),
        "value above zero": fluid.clip.GradientClipByValue(2.5, 1.5),
        "norm": fluid.clip.GradientClipByNorm(1.0),
        "global norm": fluid.clip.GradientClipByGlobalNorm(1.0),
    }
    return {
        name: _trained(
            fluid, lambda p, c=clip: M.Adam(0.1, parameter_list=p, grad_clip=c, lazy_mode=True)
        )
        for name, clip in limits.items()
    }
