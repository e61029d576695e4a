"""Runs an example from weights that depend only on their names, and writes down its losses.

    observe.py LOSSES.json EXAMPLE.py [ARGS]

It works on Paddle 1.8 and under `gpugraph run`. The losses are those given to `minimize`; of a
static graph, as they are fetched.
"""

import json
import os
import runpy
import sys
import zlib

import numpy as np


def first_values(name, shape):
    random = np.random.RandomState(zlib.crc32(name.encode()))
    inputs = np.prod(shape[1:]) if len(shape) > 2 else max(shape)
    return random.normal(0, inputs**-0.5, shape)


def main(report, example, *args):
    import paddle.fluid as fluid

    create, minimize = fluid.dygraph.Layer.create_parameter, fluid.optimizer.Optimizer.minimize
    run, losses, minimized = fluid.Executor.run, [], []

    def create_known(*given, **named):
        parameter = create(*given, **named)
        # Constants and tables that the example itself gives are equal already.
        if parameter is not None and parameter.trainable:
            drawn = parameter.numpy()
            if drawn.min() < drawn.max():
                parameter.set_value(first_values(parameter.name, drawn.shape).astype(drawn.dtype))
        return parameter

    def minimize_noted(self, loss, *given, **named):
        if fluid.in_dygraph_mode():
            losses.append(float(loss.numpy().sum()))
        else:
            minimized.append(loss)
        return minimize(self, loss, *given, **named)

    def run_noted(self, program=None, *given, **named):
        results = run(self, program, *given, **named)
        if program is fluid.default_startup_program():
            for parameter in program.all_parameters():
                tensor = fluid.global_scope().find_var(parameter.name).get_tensor()
                if np.array(tensor).min() < np.array(tensor).max():
                    values = first_values(parameter.name, parameter.shape)
                    tensor.set(values.astype("float32"), self.place)
        elif any(x is loss for x in named.get("fetch_list", ()) for loss in minimized):
            losses.append(float(results[0].mean()))
        return results

    fluid.dygraph.Layer.create_parameter = create_known
    fluid.optimizer.Optimizer.minimize = minimize_noted
    fluid.Executor.run = run_noted
    sys.path.insert(0, os.path.dirname(example))
    sys.argv = [example, *args]
    runpy.run_path(example, run_name="__main__")
    with open(report, "w") as file:
        json.dump(losses, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
