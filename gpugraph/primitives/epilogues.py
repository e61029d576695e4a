"""Products that apply their bias and activation before they store, and a sum with its ReLU."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from gpugraph.backends.base import NO_EPILOGUE, Array, Backend, Epilogue
from gpugraph.backends.formula import Formula, Step
from gpugraph.primitives.arithmetic import keep_above, keep_between, sigmoid_gradient, tanh_gradient
from gpugraph.primitives.calls import Kind, Rule, Shared, build
from gpugraph.primitives.declare import chain
from gpugraph.primitives.movement import reduce, reshape, transpose
from gpugraph.primitives.products import CONV2D_RULES, matmul

__all__ = ["CONVOLUTION", "DENSE", "add_relu"]

_RELU = Shared(lambda g, out: keep_above(g, out, 0, 0), ["out"])
#: The activations of layers whose gradient follows from their result: the kernel's name for each,
#: its parameters, and that gradient.
_ACTIVATIONS: dict[str | None, tuple[str | None, tuple[float, ...], Shared | None]] = {
    None: (None, (), None),
    "relu": ("relu", (), _RELU),
    "relu6": ("clip", (0.0, 6.0), Shared(lambda g, out: keep_between(g, out, 0, 6, 0), ["out"])),
    "sigmoid": ("sigmoid", (), Shared(sigmoid_gradient, ["out"])),
    "tanh": ("tanh", (), Shared(tanh_gradient, ["out"])),
}


def _bind(kernel: str, act: str | None, backend: Backend) -> Callable[..., Array]:
    product, (function, numbers, _) = getattr(backend, kernel), _ACTIVATIONS[act]
    plain = NO_EPILOGUE if act is None else Epilogue(None, None, function, numbers)

    def call(x: Array, weight: Array, bias: Array | None, *settings: object) -> Array:
        epilogue = plain if bias is None else Epilogue(bias, None, function, numbers)
        return product(x, weight, *settings, epilogue)

    return call


def _by_activation(kernel: str, *settings: str, **rules: Rule) -> dict[str | None, Rule]:
    kinds: dict[str, Kind] = {"x": "tensor", "weight": "tensor", "bias": "tensor or number"}
    kinds.update(dict.fromkeys(settings, "setting"))
    return {
        act: build(f"{kernel}+{act}", kinds, rules, partial(_bind, kernel, act), gradient)
        for act, (_, _, gradient) in _ACTIVATIONS.items()
    }


#: By activation, `act(x @ weight + bias)` of two matrices. The bias may be None.
DENSE = _by_activation(
    "matmul",
    x=lambda g, weight: matmul(g, transpose(weight, (1, 0))),
    weight=lambda g, x: matmul(transpose(x, (1, 0)), g),
    bias=lambda g: reshape(reduce(g, "sum", (0,)), g._data.shape[1:]),
)
#: The same for `conv2d`. The window and the groups follow the bias.
CONVOLUTION = _by_activation(
    "conv2d",
    "window",
    "groups",
    **CONV2D_RULES,
    bias=lambda g: reshape(reduce(g, "sum", (0, 2, 3)), g._data.shape[1:2]),
)
add_relu = chain(
    "add_relu",
    "x y",
    Formula(2, (Step("add", (0, 1)), Step("relu", (2,)))),
    _RELU,
    x=lambda g: g,
    y=lambda g: g,
)
