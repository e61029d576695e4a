"""A product with its bias and activation in one kernel, for layers that run eagerly.

Each function returns None unless its inputs are of the plain kind and no trace is running. The
layer then calls Paddle's three operators, which explain what is wrong and can be traced.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gpugraph import primitives as P
from gpugraph.backends.precision import BFLOAT16
from gpugraph.core.modes import state
from gpugraph.core.tensor import Tensor
from gpugraph.debug import listeners
from gpugraph.errors import Error
from gpugraph.ops import mixing
from gpugraph.ops.fast_kernels import as_declared, may_merge, reported
from gpugraph.ops.nn.convolution import sliding


def _plain(x: Any, weight: Any, bias: Any, act: str | None, channel_axis: int) -> bool:
    if state.tracer is not None or act not in P.DENSE:
        return False
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor)):
        return False
    place, dtype, shape = state.place, weight._data.dtype, weight._data.shape
    if not (x._place is weight._place is place and x._data.dtype == dtype):
        return False
    if (dtype.kind != "f" and dtype != BFLOAT16) or len(shape) < 2:
        return False
    return bias is None or (
        isinstance(bias, Tensor)
        and bias._place is place
        and bias._data.dtype == dtype
        and bias._data.shape == (shape[channel_axis],)
    )


def _factors(product: str, act: str | None, *inputs: Any) -> Sequence[Any]:
    """The inputs as mixed precision gives them to the product; Nones if it must run apart."""
    given = [x for x in inputs if x is not None]
    if act in P.DENSE and may_merge(*given) and as_declared(product, "elementwise_add", act):
        return [x if x is None else mixing.factor(x) for x in inputs]
    return [None] * len(inputs)


def _by_rows(run: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows, (inner, columns) = x._data.shape[:-1], weight._data.shape
    return P.reshape(run(P.reshape(x, (math.prod(rows), inner)), weight, bias), (*rows, columns))


def dense(x: Tensor, weight: Tensor, bias: Tensor | None, act: str | None) -> Tensor | None:
    """`act(x @ weight + bias)`."""
    if state.amp is not None:
        x, weight, bias = _factors("matmul", act, x, weight, bias)
    if not _plain(x, weight, bias, act, 1):
        return None
    shape, matrix = x._data.shape, weight._data.shape
    if len(shape) < 2 or len(matrix) != 2 or shape[-1] != matrix[0]:
        return None
    run = P.DENSE[act] if len(shape) == 2 else partial(_by_rows, P.DENSE[act])
    if listeners:
        run = reported(run, "matmul", None if bias is None else "elementwise_add", act)
    return run(x, weight, bias)


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    act: str | None,
    *,
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    groups: int,
    padding_algorithm: str = "EXPLICIT",
) -> Tensor | None:
    """`act(conv2d(x, weight) + bias)`, for NCHW images."""
    if state.amp is not None:
        x, weight, bias = _factors("conv2d", act, x, weight, bias)
    if not _plain(x, weight, bias, act, 0):
        return None
    shape, filters = x._data.shape, weight._data.shape
    if not (len(shape) == len(filters) == 4 and groups > 0):
        return None
    if filters[0] % groups or shape[1] != filters[1] * groups:
        return None
    image, settings = shape[2:], (tuple(strides), tuple(paddings), tuple(dilations))
    try:
        window = sliding(image, filters[2:], *settings, padding_algorithm)
    except Error:
        return None
    run = P.CONVOLUTION[act]
    if listeners:
        run = reported(run, "conv2d", None if bias is None else "elementwise_add", act)
    return run(x, weight, bias, window, groups)
