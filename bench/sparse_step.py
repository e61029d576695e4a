"""A sparse table's step, for gpugraph and, as a worker in Python 3.7, for Paddle 1.8.5."""

import itertools
from functools import partial

import numpy as np

from bench.paddle_worker import Repeater, serve

WIDTH = 64
#: Together they touch more rows than a cache holds.
BATCHES = 64
OPTIMIZERS = {
    "sgd": ("SGD", 10.0, {}),
    "adagrad": ("Adagrad", 0.1, {}),
    "lazy_adam": ("Adam", 0.1, {"lazy_mode": True}),
}


def training_step(fluid, name, length, count, prepare=lambda step: step):
    """A function that steps on the next `count` ids, and gives the loss as a number."""
    random, (kind, rate, options) = np.random.RandomState(0), OPTIMIZERS[name]
    start = fluid.initializer.Constant(0.0)
    table = fluid.dygraph.Embedding([length, WIDTH], is_sparse=True, param_attr=start)
    table.weight.set_value(np.resize(random.randn(997, WIDTH).astype("float32"), (length, WIDTH)))
    optimizer = getattr(fluid.optimizer, kind)(rate, parameter_list=table.parameters(), **options)
    batches = itertools.cycle(random.randint(length, size=(BATCHES, count), dtype="int64"))

    @prepare
    def step(ids):
        loss = fluid.layers.mean(fluid.layers.square(table(ids)))
        loss.backward()
        optimizer.minimize(loss)
        table.clear_gradients()
        return loss

    return lambda: step(fluid.dygraph.to_variable(next(batches))).numpy().item()


if __name__ == "__main__":
    from paddle import fluid

    with fluid.dygraph.guard(fluid.CPUPlace()):
        serve(Repeater(partial(training_step, fluid)))
