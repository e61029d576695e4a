"""How many floating-point operations each kernel stands for.

A multiplication and an addition are two, and an elementwise function is one. A convolution counts
as the direct sum, padding included, whichever way a backend computes it. Moving data is free.
The counts of the norms and softmax are nominal, as those of their plainest formulas.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from gpugraph.backends.base import Epilogue, leaves
from gpugraph.backends.norms import Norm


def _size(x: Any) -> int:
    return math.prod(x.shape)


def _convolution(image: Any, weight: Any) -> int:
    """`image` is on the side of the weight's first axis."""
    return 2 * _size(image) * math.prod(weight.shape[1:])


def _each(count: int) -> Callable[..., int]:
    """So many for each element of the first argument."""
    return lambda out, x, *_: count * _size(x)


def _moves(count: int) -> Callable[..., int]:
    """So many for each way into each state at each step."""
    return lambda out, scores, moves, *_: count * _size(scores) * (moves.shape[-2] - 2)


def _chain(out: Any, x: Any, stages: Sequence[Sequence[Any]]) -> int:
    total, image = 0, x.shape[2:]
    for weight, window, *_ in stages:
        image = window.positions(image)
        total += 2 * x.shape[0] * math.prod(image) * _size(weight)
    return total


#: By kernel name, which is also its primitive's. A rule takes the result, then the kernel's
#: arguments, and reads only shapes of the arrays.
RULES: dict[str, Callable[..., int]] = {
    "matmul": lambda out, a, *_: 2 * _size(out) * a.shape[-1],
    "attention": lambda out, q, k, *_: 2 * (_size(q) + _size(out)) * k.shape[2],
    "conv2d": lambda out, x, weight, *_: _convolution(out, weight),
    "conv2d_with_sums": lambda out, x, weight, *_: _convolution(out[0], weight),
    "conv2d_chain": _chain,
    "conv2d_data_grad": lambda out, dy, weight, *_: _convolution(dy, weight),
    "conv2d_weight_grad": lambda out, x, dy, *_: _convolution(dy, out),
    "max_pool": lambda out, x, window: _size(out) * math.prod(window.size),
    "max_pool_pick": lambda out, x, values, window: _size(out) * math.prod(window.size),
    "max_pool_grad": lambda out, x, dy, window: _size(dy) * math.prod(window.size),
    "avg_pool": lambda out, x, window, *_: _size(out) * math.prod(window.size),
    "avg_pool_grad": lambda out, dy, window, *_: _size(dy) * math.prod(window.size),
    "reduce": _each(1),
    "argmax": _each(1),
    "largest": _each(1),
    "running": _each(1),
    "path_sums": _moves(2),
    "path_sums_grad": _moves(6),
    "best_path": _moves(2),
    "edit_distance": lambda out, hyps, refs, *_: 4 * _size(hyps) * refs.shape[1],
    "scatter_add": _each(1),
    "merge_rows": lambda out, ids, rows, length: _size(rows),
    "batch_norm": _each(2),
    "batch_norm_training": _each(6),
    "batch_norm_grad": _each(8),
    "layer_norm": _each(8),
    "layer_norm_with_copy": _each(8),
    "matmul_layer_norm": lambda out, a, *_: _size(leaves(out)[0]) * (2 * a.shape[-1] + 8),
    "layer_norm_grad": _each(12),
    "softmax": _each(5),
    "softmax_grad": _each(4),
    "cross_entropy": _each(4),
    "cross_entropy_grad": _each(4),
    "fused": lambda out, operands, formula: elementwise_flops(len(formula.steps), out),
    "sums_of_squares": lambda out, arrays: 2 * sum(map(_size, arrays)),
    "update_all": lambda out, jobs, update: (
        sum(_size(job[0]) for job in jobs) * len(update.formula.steps)
    ),
}


def flops(kernel: str, args: Sequence[Any], out: Any) -> int:
    """The operations of one call. An epilogue's are left out."""
    return RULES[kernel](out, *args) if kernel in RULES else 0


def merged_flops(kernel: str, args: Sequence[Any], out: Any) -> int:
    """The same with the operators that a layer has merged into the call."""
    more = _size(out) if kernel == "softmax" and args[2] else 0
    for arg in args:
        if isinstance(arg, Epilogue):
            more += _size(out) * sum(part is not None for part in arg[:3])
        elif isinstance(arg, Norm) and arg.activation is not None:
            more += _size(args[0])
    return flops(kernel, args, out) + more


def elementwise_flops(functions: int, out: Any) -> int:
    """The operations of a chain of so many elementwise functions."""
    return functions * _size(out)
