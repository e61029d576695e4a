"""Has a convolution sum its result for the batch norm after it, which then reads it only once."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpugraph.backends.base import NO_EPILOGUE, Backend
from gpugraph.backends.norms import Norms
from gpugraph.graph.recorder import RESULT, Value


def _takes_sums(call: Value) -> bool:
    """Whether it normalises the channels of a convolution that adds at most a bias."""
    if call.kernel != "batch_norm_training":
        return False
    y, norm = call.args[:2]
    if y.kernel != "conv2d" or y.narrowed or norm.axis != 1:
        return False
    return all(epilogue._replace(bias=None) == NO_EPILOGUE for epilogue in y.args[4:])


def sum_in_convolutions(values: Sequence[Value], backend: Backend) -> list[Value]:
    """Rewrite the values in place, and return them in order, with the new ones."""
    if not isinstance(backend, Norms):
        return list(values)
    before: dict[Value, list[Value]] = {}
    for norm in filter(_takes_sums, values):
        y = norm.args[0]
        if (shape := backend.room_for_sums(y.shape, y.dtype)) is None:
            continue
        bias = y.args[4].bias if y.args[4:] else None
        call = Value((0,), np.dtype(np.uint8), "conv2d_with_sums", (*y.args[:4], bias), y.operator)
        sums = Value(shape, np.dtype(np.float64), RESULT, (call,))
        call.results, before[y] = [y, sums], [call, sums]
        y.kernel, y.args = RESULT, (call,)
        norm.args = (*(*norm.args, None)[:4], sums)
    return [x for value in values for x in (*before.get(value, ()), value)]
