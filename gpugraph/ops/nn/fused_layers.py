"""A product with its bias and activation in one kernel, for layers that run eagerly.

Each function returns None unless its inputs are of the plain kind and nobody is listening. The
layer then calls Paddle's three operators, which explain what is wrong and can be traced.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from gpugraph import primitives as P
from gpugraph.backends.base import NO_EPILOGUE, Array, Epilogue
from gpugraph.core.modes import state
from gpugraph.core.tape import Edge, Node
from gpugraph.core.tensor import Tensor, wrap
from gpugraph.debug import observers
from gpugraph.errors import Error
from gpugraph.ops.nn.convolution import sliding
from gpugraph.primitives.calls import Rule, SavedOutput, saved

#: The activations whose gradient follows from their result: the kernel's name for each, its
#: parameters, and the rule.
_ACTIVATIONS: dict[str, tuple[str, tuple[float, ...], Rule]] = {
    "relu": ("relu", (), lambda g, out: P.keep_above(g, out, 0, 0)),
    "relu6": ("clip", (0.0, 6.0), lambda g, out: P.keep_between(g, out, 0, 6, 0)),
    "sigmoid": ("sigmoid", (), P.sigmoid_gradient),
    "tanh": ("tanh", (), P.tanh_gradient),
}


def _plain(x: Any, weight: Any, bias: Any, act: str | None, channel_axis: int) -> bool:
    if state.tracer is not None or observers or not (act is None or act in _ACTIVATIONS):
        return False
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor)):
        return False
    place, dtype, shape = state.place, weight._data.dtype, weight._data.shape
    if not (x._place is weight._place is place and x._data.dtype == dtype):
        return False
    if dtype.kind != "f" or len(shape) < 2:
        return False
    return bias is None or (
        isinstance(bias, Tensor)
        and bias._place is place
        and bias._data.dtype == dtype
        and bias._data.shape == (shape[channel_axis],)
    )


def _epilogue(bias: Tensor | None, act: str | None) -> Epilogue:
    if bias is None and act is None:
        return NO_EPILOGUE
    added = None if bias is None else bias._data
    return Epilogue(added) if act is None else Epilogue(added, None, *_ACTIVATIONS[act][:2])


def _record(
    result: Array,
    inputs: tuple[Tensor, Tensor, Tensor | None],
    rules: Sequence[Callable[..., Tensor]],
    settings: tuple[Any, ...],
    act: str | None,
) -> Tensor:
    """The result, on the tape as a product followed by an activation."""
    x, weight, bias = inputs
    out = wrap(result, x._place)
    if not state.recording:
        return out
    edges: list[Edge] = []
    if (node := x._node) and not node.stopped:
        edges.append((node, rules[0], (saved(weight), *settings)))
    if (node := weight._node) and not node.stopped:
        edges.append((node, rules[1], (saved(x), *settings)))
    if bias is not None and (node := bias._node) and not node.stopped:
        edges.append((node, _bias_gradient, ()))
    if edges:
        out._node = Node(result.shape, edges)
        if act is not None:
            kept = (wrap(result, x._place, SavedOutput),)
            out._node = Node(result.shape, [(out._node, _ACTIVATIONS[act][2], kept)])
    return out


# Gradients that will not be differentiated go straight to the kernels.


def _bias_gradient(g: Tensor) -> Tensor:
    shape, backend = g._data.shape, g._place._backend
    axes = (0,) if len(shape) == 2 else (0, 2, 3)
    if state.recording:
        return P.reshape(P.reduce(g, "sum", axes), shape[1:2])
    return wrap(backend.reshape(backend.reduce(g._data, "sum", axes), shape[1:2]), g._place)


def _rows_gradient(g: Tensor, weight: Tensor) -> Tensor:
    if state.recording:
        return P.matmul(g, P.flip(weight))
    backend = g._place._backend
    return wrap(backend.matmul(g._data, backend.transpose(weight._data, (1, 0))), g._place)


def _matrix_gradient(g: Tensor, x: Tensor) -> Tensor:
    if state.recording:
        return P.matmul(P.flip(x), g)
    backend = g._place._backend
    return wrap(backend.matmul(backend.transpose(x._data, (1, 0)), g._data), g._place)


_DENSE_RULES = _rows_gradient, _matrix_gradient
_CONVOLUTION_RULES = (
    lambda g, weight, window, groups, image: P.conv2d_data_grad(g, weight, window, groups, image),
    lambda g, x, window, groups, image: P.conv2d_weight_grad(x, g, window, groups),
)


def dense(x: Tensor, weight: Tensor, bias: Tensor | None, act: str | None) -> Tensor | None:
    """`act(x @ weight + bias)`."""
    if not _plain(x, weight, bias, act, 1):
        return None
    shape, matrix = x._data.shape, weight._data.shape
    if len(shape) < 2 or len(matrix) != 2 or shape[-1] != matrix[0]:
        return None
    rows = x if len(shape) == 2 else P.reshape(x, (math.prod(shape[:-1]), matrix[0]))
    result = x._place._backend.matmul(rows._data, weight._data, _epilogue(bias, act))
    out = _record(result, (rows, weight, bias), _DENSE_RULES, (), act)
    return out if rows is x else P.reshape(out, (*shape[:-1], matrix[1]))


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
    result = x._place._backend.conv2d(x._data, weight._data, window, groups, _epilogue(bias, act))
    return _record(result, (x, weight, bias), _CONVOLUTION_RULES, (window, groups, image), act)
