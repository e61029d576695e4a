"""Matrix products, convolution and pooling. Each family is closed under differentiation."""

from __future__ import annotations

from typing import Any

from gpugraph.backends.base import Pair, Window
from gpugraph.core.tensor import Tensor
from gpugraph.primitives.calls import Kind, Rule, build
from gpugraph.primitives.declare import Operand, Spec, primitive
from gpugraph.primitives.movement import transpose


def flip(x: Tensor) -> Tensor:
    """Swap the last two axes."""
    rank = len(x._data.shape)
    return transpose(x, (*range(rank - 2), rank - 1, rank - 2))


_FLIPPED = {2: (1, 0), 3: (0, 2, 1)}
_MATRICES: dict[str, Kind] = {"a": "tensor", "b": "tensor"}
#: `matmul(a, flip(b))` and `matmul(flip(a), b)`, which spare each gradient a call.
matmul_nt: Rule = build(
    "matmul_nt",
    _MATRICES,
    {"a": lambda g, b: matmul(g, b), "b": lambda g, a: matmul_tn(g, a)},
    lambda on: lambda a, b: on.matmul(a, on.transpose(b, _FLIPPED[len(b.shape)])),
)
matmul_tn: Rule = build(
    "matmul_tn",
    _MATRICES,
    {"a": lambda g, b: matmul_nt(b, g), "b": lambda g, a: matmul(a, g)},
    lambda on: lambda a, b: on.matmul(on.transpose(a, _FLIPPED[len(a.shape)]), b),
)


@primitive(a=lambda g, b: matmul_nt(g, b), b=lambda g, a: matmul_tn(a, g))
def matmul(a: Operand, b: Operand) -> Spec:
    return Spec((*a.shape[:-1], b.shape[-1]), a.dtype)


CONV2D_RULES: dict[str, Any] = {
    "x": lambda g, x_shape, weight, window, groups: conv2d_data_grad(
        g, weight, window, groups, x_shape[2:]
    ),
    "weight": lambda g, x, window, groups: conv2d_weight_grad(x, g, window, groups),
}


@primitive(**CONV2D_RULES)
def conv2d(x: Operand, weight: Operand, window: Window, groups: int) -> Spec:
    return Spec((x.shape[0], weight.shape[0], *window.positions(x.shape[2:])), x.dtype)


@primitive(
    dy=lambda g, weight, window, groups: conv2d(g, weight, window, groups),
    weight=lambda g, dy, window, groups: conv2d_weight_grad(g, dy, window, groups),
)
def conv2d_data_grad(
    dy: Operand, weight: Operand, window: Window, groups: int, image: Pair
) -> Spec:
    return Spec((dy.shape[0], weight.shape[1] * groups, *image), dy.dtype)


@primitive(
    x=lambda g, x_shape, dy, window, groups: conv2d_data_grad(dy, g, window, groups, x_shape[2:]),
    dy=lambda g, x, window, groups: conv2d(x, g, window, groups),
)
def conv2d_weight_grad(x: Operand, dy: Operand, window: Window, groups: int) -> Spec:
    return Spec((dy.shape[1], x.shape[1] // groups, *window.size), x.dtype)


def _pool_shape(x: Operand, window: Window) -> Spec:
    return Spec((*x.shape[:2], *window.positions(x.shape[2:])), x.dtype)


@primitive(x=lambda g, x, window: max_pool_grad(x, g, window))
def max_pool(x: Operand, window: Window) -> Spec:
    return _pool_shape(x, window)


@primitive(dy=lambda g, x, window: max_pool_pick(x, g, window))
def max_pool_grad(x: Operand, dy: Operand, window: Window) -> Spec:
    return Spec(x.shape, x.dtype)


@primitive(values=lambda g, x, window: max_pool_grad(x, g, window))
def max_pool_pick(x: Operand, values: Operand, window: Window) -> Spec:
    return _pool_shape(x, window)


@primitive(x=lambda g, x_shape, window, exclusive: avg_pool_grad(g, window, exclusive, x_shape[2:]))
def avg_pool(x: Operand, window: Window, exclusive: bool) -> Spec:
    return _pool_shape(x, window)


@primitive(dy=lambda g, window, exclusive: avg_pool(g, window, exclusive))
def avg_pool_grad(dy: Operand, window: Window, exclusive: bool, image: Pair) -> Spec:
    return Spec((*dy.shape[:2], *image), dy.dtype)
