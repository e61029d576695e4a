"""Saving and loading, and the static calls that run a saved model."""

import os
import tempfile
from pathlib import Path

import numpy as np

STATIC = str(Path(__file__).parents[2] / "golden" / "checkpoints" / "v18_static")
INPUT = np.arange(6, dtype="float32").reshape(2, 3)


def _dense(fluid):
    layer = fluid.dygraph.Linear(3, 2, act="tanh")
    layer.weight.set_value(np.linspace(-0.2, 0.3, 6, dtype="float32").reshape(3, 2))
    return layer


def checkpoint(paddle):
    fluid = paddle.fluid
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "model")
        fluid.dygraph.save_dygraph(_dense(fluid).state_dict(), path)
        weights, optimizer = fluid.dygraph.load_dygraph(path)
        return dict(weights, files=os.listdir(folder), alone=optimizer is None)


def _run_saved(fluid, folder):
    executor, scope, found = fluid.Executor(fluid.CPUPlace()), fluid.Scope(), {}
    with fluid.scope_guard(scope):
        program, feeds, fetches = fluid.io.load_inference_model(folder, executor)
        weight = next(v.name for v in program.list_vars() if v.name.endswith("w_0"))
        # Paddle takes none of a loaded program's variables for a parameter.
        params = (
            fluid.io.load_persistables if fluid.__name__ == "paddle.fluid" else fluid.io.load_params
        )
        reloads = {
            "params": lambda: params(executor, folder, program),
            "load": lambda: fluid.load(program, folder, executor),
            "vars": lambda: fluid.io.load_vars(
                executor, folder, program, predicate=fluid.io.is_persistable
            ),
            "persistables": lambda: fluid.io.load_persistables(executor, folder, program),
            "state": lambda: fluid.io.set_program_state(program, {weight: INPUT.T / 9}),
        }
        for name, reload in reloads.items():
            stored = fluid.global_scope().find_var(weight).get_tensor()
            stored.set(np.zeros((3, 2), "float32"), fluid.CPUPlace())
            reload()
            (found[name],) = executor.run(program, {feeds[0]: INPUT}, fetches)
    return found


def traced_layer_in_an_executor(paddle):
    fluid = paddle.fluid
    x = fluid.dygraph.to_variable(INPUT)
    out, traced = fluid.dygraph.TracedLayer.trace(_dense(fluid), [x])
    with tempfile.TemporaryDirectory() as folder:
        traced.save_inference_model(folder)
        found = fluid.dygraph.base.switch_to_static_graph(_run_saved)(fluid, folder)
    return dict(found, eager=out, traced=traced([x])[0])


def state_of_a_static_program(paddle):
    load = paddle.fluid.dygraph.base.switch_to_static_graph(paddle.fluid.io.load_program_state)
    return {name: values.ravel()[:4] for name, values in load(STATIC).items()}
