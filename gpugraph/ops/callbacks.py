"""Puts Python functions of NumPy arrays on the tape. They are not operators, and do not trace."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugraph import primitives as P
from gpugraph.core.dtypes import FLOAT64
from gpugraph.core.modes import state
from gpugraph.core.tensor import Tensor
from gpugraph.errors import GradientError, ShapeError

Arrays = Sequence[NDArray[Any]]


def watch_gradient(x: Tensor, watch: Callable[[Tensor], None]) -> None:
    """Have `watch` called with each gradient that flows back through `x` from its later uses."""

    def rule(gradient: Tensor) -> Tensor:
        watch(gradient)
        return gradient

    x._node = P.with_gradients(x, [(x, rule)])._node


def attach(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    backward: Callable[[Arrays], Sequence[NDArray[Any] | None]],
) -> None:
    """Let gradients flow from `outputs` to `inputs` by `backward`, which maps all to all."""
    if not outputs:
        return
    place, shapes = outputs[0]._place, [(out._shape, out._dtype) for out in outputs]
    ends = np.cumsum([math.prod(shape) for shape, _ in shapes]).tolist()
    spans = list(map(range, [0, *ends], ends))
    latest: list[Any] = [None, None]

    def rule(position: int, like: Tensor, joint: Tensor) -> Tensor:
        if state.recording:
            raise GradientError("py_func has no second derivative, so create_graph must be False")
        if latest[0] is not joint:
            pieces = zip(np.split(joint._host(), ends[:-1]), shapes, strict=True)
            latest[:] = joint, backward([g.reshape(s).astype(kind) for g, (s, kind) in pieces])
        if (gradient := latest[1][position]) is None:
            return P.full(place, like._shape, 0, like._dtype)
        if gradient.shape != like._shape:
            raise ShapeError(
                f"py_func: the gradient of x[{position}] has shape {list(gradient.shape)}, "
                f"expected {list(like._shape)}"
            )
        return P.constant(place, gradient.astype(like._dtype))

    # A node stands for one value, so the outputs' gradients meet in a vector that holds them all.
    rules = [(x, partial(rule, i, P.detach(x))) for i, x in enumerate(inputs)]
    joint = P.with_gradients(P.full(place, (ends[-1],), 0, FLOAT64), rules)
    for out, span in zip(outputs, spans, strict=True):
        out._node = P.cast(P.reshape(P.slice(joint, (span,)), out._shape), out._dtype)._node
