"""Small programs that run unchanged on Paddle 1.8 and on gpugraph, for what is not an operator.

A scenario is a public function of a module here. It gets `paddle`, runs inside a guard, and returns
a dict of tensors, arrays, numbers, strings or lists of them. The modules import neither framework,
and keep to the syntax of Python 3.7.
"""

import importlib
import inspect
import pkgutil

import numpy as np


def _scenarios(name):
    module = importlib.import_module(__name__ + "." + name)
    return [
        function
        for key, function in vars(module).items()
        if inspect.isfunction(function) and function.__module__ == module.__name__
        if not key.startswith("_")
    ]


TOPICS = {
    found.name: _scenarios(found.name)
    for found in pkgutil.iter_modules(__path__)
    if not found.name.startswith("_")
}


def run(scenario, paddle):
    return {
        name: value.numpy() if hasattr(value, "numpy") else np.asarray(value)
        for name, value in scenario(paddle).items()
    }
