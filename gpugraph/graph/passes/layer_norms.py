"""Has a layer norm finish the product before it, and round its result for the products after it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence, Set

import numpy as np

from gpugraph.backends.base import NO_EPILOGUE, Backend
from gpugraph.backends.formula import Formula
from gpugraph.backends.norms import Norms, RowNorm
from gpugraph.backends.precision import HALVES, name_of
from gpugraph.core.dtypes import FLOAT32
from gpugraph.graph.passes.fusion import applies, find_readers, live
from gpugraph.graph.recorder import RESULT, Value

Readers = Mapping[Value, list[Value]]

#: A joined product lies outside the arena, and one that is larger is seldom split.
_MOST_BYTES = 4 << 20


def _rounds(x: Value) -> bool:
    return x.dtype in HALVES and applies(x, Formula.single(f"to_{name_of(x.dtype)}", 1))


def _product_behind(x: Value, length: int, readers: Readers, kept: Set[Value]) -> Value | None:
    """The product whose rows `x` has, if it applies no function and nothing else reads it."""
    while x not in kept and len(readers[x]) == 1:
        if x.kernel == "matmul" and x.shape[-1] == length:
            epilogue = (*x.args, NO_EPILOGUE)[2]
            only_adds = epilogue._replace(bias=None, residual=None) == NO_EPILOGUE
            addends = x.operands[2:]
            return x if only_adds and all(each.dtype == FLOAT32 for each in addends) else None
        if x.kernel != "reshape":
            break
        x = x.args[0]
    return None


def _joined(y: Value, readers: Readers, kept: Set[Value], backend: Norms) -> Value | None:
    """The call of which the layer norm `y`, and any cast of it, have become results."""
    x, scale, shift, axis, epsilon = y.args
    norm = RowNorm(math.prod(x.shape[axis:]), scale, shift, epsilon)
    copy = next(filter(_rounds, readers[y]), None)
    product = _product_behind(x, norm.length, readers, kept) if x.nbytes <= _MOST_BYTES else None
    if not (copy or product):
        return None
    if not backend.offers_joined_norm(norm.length, (copy or y).dtype):
        return None
    call = Value((0,), np.dtype(np.uint8), "layer_norm_with_copy", (x, norm), y.operator)
    call.results = [y if y in kept or readers[y] != [copy] else None, copy]
    if product is not None:
        call.kernel, call.operator = "matmul_layer_norm", product.operator
        call.args = (*(*product.args, NO_EPILOGUE)[:3], norm)
    if copy is not None:
        call.narrowed, copy.narrowed = copy.narrowed, ""
        copy.kernel, copy.args = RESULT, (call,)
    y.kernel, y.args = RESULT, (call,)
    return call


def join_layer_norms(
    values: Sequence[Value], outputs: Sequence[Value], backend: Backend
) -> list[Value]:
    """Rewrite the values in place, and return those that remain, in order."""
    norms = [x for x in values if x.kernel == "layer_norm" and x.dtype == FLOAT32]
    if not (norms and isinstance(backend, Norms)):
        return list(values)
    readers, kept = find_readers(values), set(outputs)
    ahead = {y: [call] for y in norms if (call := _joined(y, readers, kept, backend))}
    return live([x for value in values for x in (*ahead.get(value, ()), value)], outputs)
