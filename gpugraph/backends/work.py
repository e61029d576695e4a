"""How many floating-point operations each kernel stands for.

A multiplication and an addition are two, and an elementwise function is one. A convolution counts
as the direct sum, padding included, whichever way a backend computes it. Moving data is free.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any


def _size(x: Any) -> int:
    return math.prod(x.shape)


def _convolution(image: Any, weight: Any) -> int:
    """`image` is on the side of the weight's first axis."""
    return 2 * _size(image) * math.prod(weight.shape[1:])


#: By kernel name, which is also its primitive's. A rule takes the result, then the kernel's
#: arguments, and reads only shapes of the arrays.
RULES: dict[str, Callable[..., int]] = {
    "matmul": lambda out, a, *_: 2 * _size(out) * a.shape[-1],
    "conv2d": lambda out, x, weight, *_: _convolution(out, weight),
    "conv2d_data_grad": lambda out, dy, weight, *_: _convolution(dy, weight),
    "conv2d_weight_grad": lambda out, x, dy, *_: _convolution(dy, out),
    "max_pool": lambda out, x, window: _size(out) * math.prod(window.size),
    "max_pool_pick": lambda out, x, values, window: _size(out) * math.prod(window.size),
    "max_pool_grad": lambda out, x, dy, window: _size(dy) * math.prod(window.size),
    "avg_pool": lambda out, x, window, *_: _size(out) * math.prod(window.size),
    "avg_pool_grad": lambda out, dy, window, *_: _size(dy) * math.prod(window.size),
    "reduce": lambda out, x, *_: _size(x),
    "argmax": lambda out, x, *_: _size(x),
    "scatter_add": lambda out, updates, *_: _size(updates),
    "fused": lambda out, operands, formula: _size(out) * len(formula.steps),
    "sums_of_squares": lambda out, arrays: 2 * sum(map(_size, arrays)),
    "update_all": lambda out, jobs, update: (
        sum(_size(job[0]) for job in jobs) * len(update.formula.steps)
    ),
}


def flops(kernel: str, args: Sequence[Any], out: Any) -> int:
    """The operations of one call. An epilogue's are left out."""
    return RULES[kernel](out, *args) if kernel in RULES else 0


def elementwise_flops(out: Any) -> int:
    """The operations of one elementwise function."""
    return _size(out)
