"""Run an inference model in Paddle 2: `python run_inference.py PREFIX RESULTS.npz ...`.

For each pair of arguments, the outputs for inputs `x0`, `x1` are added as `y0`, `y1`.
"""

import sys

import numpy as np
import paddle

paddle.enable_static()
executor = paddle.static.Executor(paddle.CPUPlace())
for prefix, path in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
    with paddle.static.scope_guard(paddle.static.Scope()):
        program, (feed,), fetches = paddle.static.load_inference_model(prefix, executor)
        results = dict(np.load(path))
        for index in "01":
            (results[f"y{index}"],) = executor.run(program, {feed: results[f"x{index}"]}, fetches)
        np.savez(path, **results)
