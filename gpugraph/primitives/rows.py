"""The optional kernels of backends/norms.py. Ask `Backend.offers` before using one."""

from __future__ import annotations

import math
from typing import Any

from gpugraph.backends.layout import DType
from gpugraph.core.dtypes import FLOAT32
from gpugraph.core.modes import state
from gpugraph.core.tensor import Tensor
from gpugraph.primitives.arithmetic import exp, multiply, subtract
from gpugraph.primitives.declare import SHAPE_RULES, Operand, Spec, primitive
from gpugraph.primitives.movement import reduce

__all__ = ["softmax"]


def _softmax_gradient(g: Tensor, out: Tensor, logarithm: bool) -> Tensor:
    if not state.recording:
        return softmax_grad(out, g, logarithm)
    last = (len(g._shape) - 1,)
    if logarithm:
        return subtract(g, multiply(exp(out), reduce(g, "sum", last)))
    return multiply(out, subtract(g, reduce(multiply(g, out), "sum", last)))


@primitive(x=_softmax_gradient)
def softmax(x: Operand, floor: float, logarithm: bool) -> Spec:
    return Spec(x.shape, x.dtype)


@primitive()
def softmax_grad(y: Operand, dy: Operand, logarithm: bool) -> Spec:
    return Spec(y.shape, y.dtype)


def _like(x: Operand, *others: Any) -> Spec:
    return Spec(x.shape, x.dtype)


def _gradients(x: Operand, length: int, affine: DType | None) -> list[Spec | None]:
    return [_like(x), *[None if affine is None else Spec((length,), affine)] * 2]


# The primitives of these kernels stand beside their operators, whose formulas they carry.
SHAPE_RULES.update(
    batch_norm=_like,
    batch_norm_training=lambda x, norm, momentum: [_like(x), [_like(norm.scale)] * 4],
    batch_norm_grad=lambda x, dy, norm, of_batch, affine: _gradients(
        x, x.shape[norm.axis], FLOAT32 if of_batch or affine else None
    ),
    layer_norm=_like,
    layer_norm_grad=lambda x, dy, scale, axis, epsilon, affine: _gradients(
        x, math.prod(x.shape[axis:]), affine
    ),
    cross_entropy=lambda x, *others: [
        Spec((*x.shape[:-1], 1), x.dtype),
        Spec((*x.shape[:-1], 2), FLOAT32),
    ],
    cross_entropy_grad=_like,
)
