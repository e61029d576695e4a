"""Run by Paddle 1.8.5: `python classic_operators.py FOLDER [INPUTS.npz]`.

Runs the model in FOLDER on the inputs `x0` and `x1`, and writes `results.npz` beside it. Without
inputs, it first saves a model there whose operators are rewritten at load.
"""

import os
import sys

import numpy as np
from paddle import fluid
from paddle.fluid import layers

executor = fluid.Executor(fluid.CPUPlace())


def export(folder):
    x = fluid.data("x", [None, 4, None, None])
    small = layers.pool2d(x, [3, 2], "avg", [3, 2])
    rows = layers.reshape(layers.transpose(x, [0, 2, 3, 1]), [-1, 4])
    label = layers.reshape(layers.argmin(rows, 1), [-1, 1])
    fixed = {"densities": [3, 1], "fixed_sizes": [4.0, 7.0], "fixed_ratios": [1.0, 2.0]}
    outputs = [
        *(layers.cross_entropy(layers.softmax(rows), label, ignore_index=i) for i in (-100, 2)),
        *(layers.space_to_depth(layers.reshape(x, [-1, 8, 4, 6]), 2), layers.maxout(x, 2)),
        *(layers.hard_shrink(x, 0.3), layers.softshrink(x, 0.4), layers.thresholded_relu(x, 0.6)),
        layers.linspace(-1.0, 2.0, 7, "float32"),
        *layers.density_prior_box(small, x, **fixed),
        *layers.density_prior_box(small, x, clip=True, steps=[9.0, 6.0], offset=0.3, **fixed),
        *layers.density_prior_box(small, x, steps=[5.0, 8.0], flatten_to_2d=True, **fixed),
    ]
    fluid.io.save_inference_model(folder, ["x"], outputs, executor)
    random, shapes = np.random.RandomState(0), [(1, 4, 6, 8), (2, 4, 12, 10)]
    return {f"x{i}": random.randn(*shape).astype("float32") for i, shape in enumerate(shapes)}


def main(folder, inputs=None):
    given = np.load(inputs) if inputs else export(folder)
    program, (feed,), fetches = fluid.io.load_inference_model(
        folder, executor, params_filename="__params__" if inputs else None
    )
    results = {}
    for index in "01":
        x = results[f"x{index}"] = given[f"x{index}"]
        for column, y in enumerate(executor.run(program, {feed: x}, fetches)):
            results[f"y{index}_{column}"] = y
    np.savez(os.path.join(folder, "results.npz"), **results)


if __name__ == "__main__":
    main(*sys.argv[1:])
