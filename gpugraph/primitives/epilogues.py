"""Products that apply their bias and activation before they store, and a sum with its ReLU."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from gpugraph.backends.base import NO_EPILOGUE, Array, Backend, Epilogue, Window
from gpugraph.backends.formula import Formula, Step
from gpugraph.primitives.arithmetic import keep_above, keep_between, sigmoid_gradient, tanh_gradient
from gpugraph.primitives.calls import Kind, Rule, Shared, build
from gpugraph.primitives.declare import chain
from gpugraph.primitives.movement import broadcast_to, reshape
from gpugraph.primitives.products import CONV2D_RULES, matmul_nt, matmul_tn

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
    make, rest = tuple.__new__, plain[1:]  # cheaper than `Epilogue(...)`

    def dense(x: Array, weight: Array, bias: Array | None) -> Array:
        return product(x, weight, plain if bias is None else make(Epilogue, (bias, *rest)))

    def convolution(
        x: Array, weight: Array, bias: Array | None, window: Window, groups: int
    ) -> Array:
        epilogue = plain if bias is None else make(Epilogue, (bias, *rest))
        return product(x, weight, window, groups, epilogue)

    return dense if kernel == "matmul" else convolution


def _by_activation(kernel: str, *settings: str, **rules: Rule) -> dict[str | None, Rule]:
    kinds: dict[str, Kind] = {"x": "tensor", "weight": "tensor", "bias": "tensor or number"}
    kinds.update(dict.fromkeys(settings, "setting"))
    return {
        act: build(f"{kernel}+{act}", kinds, rules, partial(_bind, kernel, act), gradient)
        for act, (_, _, gradient) in _ACTIVATIONS.items()
    }


_OTHER_AXES = {2: (0,), 4: (0, 2, 3)}
#: A vector of the sums over all axes but the second.
_channel_sums = build(
    "channel_sums",
    {"x": "tensor"},
    {
        "x": lambda g, x_shape: broadcast_to(
            reshape(g, (x_shape[1], 1, 1)[: len(x_shape) - 1]), x_shape
        )
    },
    lambda on: lambda x: on.reshape(on.reduce(x, "sum", _OTHER_AXES[len(x.shape)]), x.shape[1:2]),
)
#: By activation, `act(x @ weight + bias)` of two matrices. The bias may be None.
DENSE = _by_activation(
    "matmul",
    x=lambda g, weight: matmul_nt(g, weight),
    weight=lambda g, x: matmul_tn(x, g),
    bias=_channel_sums,
)
#: The same for `conv2d`. The window and the groups follow the bias.
CONVOLUTION = _by_activation("conv2d", "window", "groups", **CONV2D_RULES, bias=_channel_sums)
add_relu = chain(
    "add_relu",
    "x y",
    Formula(2, (Step("add", (0, 1)), Step("relu", (2,)))),
    _RELU,
    x=lambda g: g,
    y=lambda g: g,
)
