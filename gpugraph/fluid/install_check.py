"""`paddle.fluid.install_check`. `gpugraph doctor` checks more."""

from __future__ import annotations

import numpy as np

from gpugraph.core.modes import switched
from gpugraph.errors import Error
from gpugraph.fluid import layers, unique_name
from gpugraph.fluid.executor import Executor, Scope
from gpugraph.fluid.initializer import Constant
from gpugraph.fluid.optimizer import SGD
from gpugraph.static.program import Program, program_guard

__all__ = ["run_check"]


def run_check() -> None:
    """Train a tiny static graph on the default place, and say that it works or raise."""
    main, startup, scope, executor = Program(), Program(), Scope(), Executor()
    with switched(place=None), program_guard(main, startup), unique_name.guard():
        y = layers.fc(layers.data("x", [2]), 1, param_attr=Constant(1.0), bias_attr=False)
        SGD(0.25).minimize(loss := layers.mean(y))
    executor.run(startup, scope=scope)
    feed = {"x": np.ones((2, 2), "float32")}
    losses = [executor.run(main, feed, [loss], scope=scope)[0].item() for _ in range(3)]
    if losses != (expected := [2.0, 1.5, 1.0]):
        raise Error(f"on {executor.place}, the losses are {losses}, expected {expected}")
    print(f"gpugraph is installed, and trains on {executor.place}.")
