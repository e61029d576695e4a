"""Turns the sums that a backward pass makes into parts of the products that feed them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from gpugraph.backends.base import NO_EPILOGUE, Backend, Window
from gpugraph.backends.formula import Formula
from gpugraph.core.dtypes import FLOAT32
from gpugraph.graph.passes.fusion import applies, count_uses, live
from gpugraph.graph.recorder import CONSTANT, Value

_ADD = Formula.single("add", 2)
_POINTWISE = Window((1, 1))


def _is_sum(x: Value) -> bool:
    return x.dtype == FLOAT32 and applies(x, _ADD)


def _is_shallow(x: Value) -> bool:
    """Whether it is a plain product that is much larger than its factors."""
    if x.kernel != "matmul" or len(x.shape) != 2 or x.args[2:] not in ((), (NO_EPILOGUE,)):
        return False
    return 0 < 2 * sum(factor.nbytes for factor in x.args[:2]) <= x.nbytes


def _joined(products: Sequence[Value]) -> list[Value]:
    """The two factors of the one product that is their sum."""
    rows, columns = products[0].shape
    left, right = ([x.args[side] for x in products] for side in (0, 1))
    depth, operator = sum(b.shape[0] for b in right), products[0].operator
    return [
        Value((rows, depth), FLOAT32, "concat", (left, 1), operator),
        Value((depth, columns), FLOAT32, "concat", (right, 0), operator),
    ]


def _join_products(values: Sequence[Value], uses: Counter[Value]) -> list[Value]:
    """A weight that is used at each step of a sequence gets its gradient from one product."""
    terms: dict[Value, list[Value]] = {}
    for value in values:
        if _is_shallow(value):
            terms[value] = [value]
        elif _is_sum(value) and all(x in terms and uses[x] == 1 for x in value.args[0]):
            first, second = value.args[0]
            terms[value] = terms.pop(first) + terms.pop(second)
    result = []
    for value in values:
        if len(products := terms.get(value, [])) > 1:
            result += (factors := _joined(products))
            value.kernel, value.args = "matmul", tuple(factors)
            value.operator = products[0].operator
        result.append(value)
    return result


def _as_convolutions(values: Sequence[Value], uses: Counter[Value]) -> list[Value]:
    """The gradient of a 1x1 convolution is another, whose epilogue can then take the sum."""
    summed = {x for value in values if _is_sum(value) for x in value.args[0] if uses[x] == 1}
    result = []
    for value in values:
        if value in summed and value.kernel == "conv2d_data_grad":
            dy, weight, window, groups, _ = value.args
            if (window, groups) == (_POINTWISE, 1) and weight.kernel != CONSTANT:
                shape = (weight.shape[1], weight.shape[0], 1, 1)
                result.append(Value(shape, FLOAT32, "transpose", (weight, (1, 0, 2, 3))))
                value.kernel, value.args = "conv2d", (dy, result[-1], window, groups)
        result.append(value)
    return result


def absorb_sums(values: Sequence[Value], outputs: Sequence[Value], backend: Backend) -> list[Value]:
    """Rewrite the values in place, and return those that remain, in order."""
    values = live(values, outputs)
    if not backend.has_cheap_calls:
        return values
    uses = count_uses(values, outputs)
    return live(_as_convolutions(_join_products(values, uses), uses), outputs)
