"""Optional kernels over rows, which `compile` plans too. Ask `Backend.offers` before using one."""

from __future__ import annotations

from typing import cast

from gpugraph.backends.norms import Norms
from gpugraph.core.modes import state
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.primitives.arithmetic import exp, multiply, subtract
from gpugraph.primitives.declare import SHAPE_RULES, Operand, Spec, primitive
from gpugraph.primitives.movement import reduce

__all__ = ["softmax"]


def _softmax_gradient(g: Tensor, out: Tensor, logarithm: bool) -> Tensor:
    if not state.recording:
        backend = cast(Norms, g._place._backend)
        return wrap(backend.softmax_grad(out._data, g._data, logarithm), g._place)
    last = (len(g._shape) - 1,)
    if logarithm:
        return subtract(g, multiply(exp(out), reduce(g, "sum", last)))
    return multiply(out, subtract(g, reduce(multiply(g, out), "sum", last)))


@primitive(x=_softmax_gradient)
def softmax(x: Operand, floor: float, logarithm: bool) -> Spec:
    return Spec(x.shape, x.dtype)


SHAPE_RULES["layer_norm"] = lambda x, *others: Spec(x.shape, x.dtype)
