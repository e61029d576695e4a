"""Arithmetic, products, normalisation and activations, as the operators that runtimes optimise."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpugraph.core.dtypes import FLOAT32, FLOAT64
from gpugraph.core.modes import current_place
from gpugraph.core.tensor import wrap
from gpugraph.formats.onnx.elementwise import apply
from gpugraph.formats.onnx.graph import Graph, OnnxValue
from gpugraph.formats.onnx.rules import RULES, rule
from gpugraph.formats.onnx.windows import channels_first, to_data_format
from gpugraph.graph.symbolic import is_fixed
from gpugraph.ops.declare import OPERATORS
from gpugraph.ops.nn.norms import uses_batch_statistics

#: Their formulas compare lengths only to see that they broadcast, which ONNX does as it runs.
_BROADCASTING = (
    *(f"elementwise_{name}" for name in ("add", "sub", "mul", "div", "floordiv", "mod", "pow")),
    *("elementwise_max", "elementwise_min", "logical_and", "logical_or", "logical_xor"),
    *("equal", "not_equal", "less_than", "less_equal", "greater_than", "greater_equal"),
    *("addmm", "cos_sim", "dist"),
)


def _broadcasting(type: str, g: Graph, *xs: OnnxValue, axis: int = -1, **attrs: Any) -> Any:
    rank = max(x.rank for x in xs)
    if axis != -1:
        xs = tuple(
            x if x.rank == rank else g.reshape(x, (*x.shape, *[1] * rank)[: rank - axis])
            for x in xs
        )
    g.lengths.lenient = True
    try:
        out = OPERATORS[type].formula(*(wrap(x, current_place(type)) for x in xs), **attrs)
    finally:
        g.lengths.lenient = False
    return [x._data for x in out] if isinstance(out, tuple) else out._data


RULES.update({type: partial(_broadcasting, type) for type in _BROADCASTING})


def _given(g: Graph, number: float | OnnxValue, like: OnnxValue) -> OnnxValue:
    return g.cast(g.operand(number, like.dtype), like.dtype)


@rule("scale")
def _scale(
    g: Graph, x: OnnxValue, *, scale: Any, bias: Any, bias_after_scale: bool
) -> OnnxValue | None:
    """The formula would take a free length to differ from 0 and 1."""
    if not isinstance(scale, OnnxValue) and is_fixed(scale, bias):
        return None
    if bias_after_scale:
        return apply(g, "multiply_add", x, _given(g, scale, x), bias)
    return apply(g, "multiply", apply(g, "add", x, bias), _given(g, scale, x))


@rule("clip")
def _clip(g: Graph, x: OnnxValue, *, min: Any, max: Any) -> OnnxValue:
    return apply(g, "clip", x, _given(g, min, x), _given(g, max, x))


@rule("pow")
def _pow(g: Graph, x: OnnxValue, *, factor: Any) -> OnnxValue | None:
    return apply(g, "power", x, _given(g, factor, x)) if isinstance(factor, OnnxValue) else None


@rule("matmul", "bmm")
def _matmul(
    g: Graph,
    x: OnnxValue,
    y: OnnxValue,
    *,
    transpose_X: bool = False,
    transpose_Y: bool = False,
    alpha: float = 1,
) -> OnnxValue | None:
    vector = min(x.rank, y.rank) == 1
    if x.rank + y.rank < 3 or (vector and (transpose_X or transpose_Y)):
        return None

    def flipped(z: OnnxValue) -> OnnxValue:
        return g.transpose(z, [*range(z.rank - 2), z.rank - 1, z.rank - 2])

    out = g("MatMul", flipped(x) if transpose_X else x, flipped(y) if transpose_Y else y)
    return out if alpha == 1 else g("Mul", out, alpha)


@rule("mul")
def _mul(
    g: Graph, x: OnnxValue, y: OnnxValue, *, x_num_col_dims: int, y_num_col_dims: int
) -> OnnxValue | None:
    if is_fixed(*x.shape, *y.shape):
        return None
    outer, columns = x.shape[:x_num_col_dims], math.prod(x.shape[x_num_col_dims:])
    rows, inner = math.prod(y.shape[:y_num_col_dims]), y.shape[y_num_col_dims:]
    a, b = g.reshape(x, [*outer, columns]), g.reshape(y, [rows, math.prod(inner)])
    return g.reshape(g("MatMul", a, b, shape=[*outer, b.shape[1]]), [*outer, *inner])


@rule("softmax")
def _softmax(g: Graph, x: OnnxValue, *, axis: int) -> OnnxValue | None:
    """ONNX's lacks Paddle's floor, which keeps a logarithm finite."""
    return None if g.magnified else g("Softmax", x, axis=axis)


def _in_float32(type: str) -> Callable[..., OnnxValue | None]:
    """Attributes are float32, and runtimes have few of these kernels in float64."""

    def activation(g: Graph, x: OnnxValue, **attrs: float) -> OnnxValue | None:
        names = {"slope": "alpha", "offset": "beta", "scale": "gamma"}
        settings: dict[str, Any] = {names.get(key, key): float(n) for key, n in attrs.items()}
        return None if x.dtype == FLOAT64 else g(type, x, **settings)

    return activation


for _type in ("hard_sigmoid", "elu", "selu", "softplus", "softsign"):
    RULES[_type] = _in_float32(_type.title().replace("_", ""))


@rule("gelu")
def _gelu(g: Graph, x: OnnxValue, *, approximate: bool) -> OnnxValue | None:
    """In the form that runtimes recognise."""
    if approximate:
        return None
    return g("Mul", g("Mul", x, g("Add", g("Erf", g("Div", x, math.sqrt(2))), 1)), 0.5)


@rule("prelu")
def _prelu(g: Graph, x: OnnxValue, alpha: OnnxValue, *, mode: str) -> OnnxValue | None:
    if x.dtype == FLOAT64:
        return None
    channels = (math.prod(alpha.shape), *[1] * (x.rank - 2))
    shape = {"all": (), "channel": channels, "element": x.shape[1:]}[mode]
    return g("PRelu", x, g.reshape(alpha, shape))


@rule("lrn")
def _lrn(
    g: Graph, x: OnnxValue, *, n: int, k: float, alpha: float, beta: float, data_format: str
) -> OnnxValue | None:
    if x.dtype != FLOAT32 or min(alpha, beta) <= 0 or n % 2 == 0:
        return None
    x = channels_first(g, x, data_format)
    out = g("LRN", x, size=n, alpha=float(alpha * n), beta=float(beta), bias=float(k))
    return to_data_format(g, out, data_format)


@rule("batch_norm")
def _batch_norm(
    g: Graph, x: OnnxValue, *vectors: OnnxValue, epsilon: float, data_layout: str, **attrs: Any
) -> tuple[OnnxValue, None, None] | None:
    if uses_batch_statistics(
        attrs["is_test"], attrs["use_global_stats"], attrs["trainable_statistics"]
    ):
        return None
    wide = channels_first(g, g.cast(x, vectors[0].dtype), data_layout)
    out = g("BatchNormalization", wide, *vectors, epsilon=float(epsilon), shape=wide.shape)
    return g.cast(to_data_format(g, out, data_layout), x.dtype), None, None


def _or_full(g: Graph, vector: OnnxValue | None, count: int, value: float) -> OnnxValue:
    return g.cast(vector, FLOAT32) if vector else g.constant(np.full(count, value, FLOAT32))


@rule("layer_norm")
def _layer_norm(
    g: Graph,
    x: OnnxValue,
    scale: OnnxValue | None,
    bias: OnnxValue | None,
    *,
    epsilon: float,
    begin_norm_axis: int,
) -> OnnxValue | None:
    tail = x.shape[begin_norm_axis:]
    if x.dtype == FLOAT64 or not (scale or is_fixed(*tail)):
        return None
    factor = g.reshape(_or_full(g, scale, math.prod(tail), 1), tail)
    shift = [g.reshape(g.cast(bias, FLOAT32), tail)] if bias else []
    settings: dict[str, Any] = {"axis": begin_norm_axis, "epsilon": float(epsilon)}
    out = g("LayerNormalization", g.cast(x, FLOAT32), factor, *shift, shape=x.shape, **settings)
    return g.cast(out, x.dtype)


@rule("instance_norm", "group_norm")
def _group_norm(
    g: Graph,
    x: OnnxValue,
    scale: OnnxValue | None,
    bias: OnnxValue | None,
    *,
    epsilon: float,
    groups: int | None = None,
    data_layout: str = "NCHW",
) -> OnnxValue | None:
    out = channels_first(g, g.cast(x, FLOAT32), data_layout)
    shape, channels = out.shape, out.shape[1]
    if x.dtype == FLOAT64 or x.rank < 3 or not is_fixed(channels):
        return None
    normalised = partial(g, "InstanceNormalization", epsilon=float(epsilon))
    if groups in (None, channels):
        out = normalised(out, _or_full(g, scale, channels, 1), _or_full(g, bias, channels, 0))
    else:
        assert groups is not None
        out = g.reshape(out, [shape[0], groups, math.prod(shape[1:]) // groups])
        out = normalised(out, _or_full(g, None, groups, 1), _or_full(g, None, groups, 0))
        out = g.reshape(out, shape)
        for type, vector in (("Mul", scale), ("Add", bias)):
            if vector:
                spread = [channels, *[1] * (x.rank - 2)]
                out = g(type, out, g.reshape(g.cast(vector, FLOAT32), spread))
    return g.cast(to_data_format(g, out, data_layout), x.dtype)
