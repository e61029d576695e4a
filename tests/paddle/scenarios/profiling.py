"""The profiler changes no result, refuses unknown choices, and may be stopped or started twice."""

import os
import tempfile

import numpy as np


def _refused(function, *arguments):
    try:
        function(*arguments)
    except ValueError:
        return True
    return False


def profiled_gradient(paddle):
    fluid = paddle.fluid
    profiler = fluid.profiler
    x = fluid.dygraph.to_variable(np.array([1.0, 2.0], "float32"))
    x.stop_gradient = False
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "profile")
        profiler.stop_profiler("total", path)
        idle = os.path.exists(path)
        with profiler.profiler("All", "ave", path, "OpDetail"):
            profiler.start_profiler("CPU")
            y = fluid.layers.tanh(x) * x
            profiler.reset_profiler()
            y.backward()
        refused = [
            _refused(profiler.start_profiler, "cpu"),
            _refused(profiler.start_profiler, "CPU", "Detail"),
        ]
        profiler.start_profiler("CPU", "AllOpDetail")
        refused.append(_refused(profiler.stop_profiler, "name", path))
        profiler.stop_profiler(None, path)
        return {"y": y, "x": x.gradient(), "refused": refused, "idle": idle}
