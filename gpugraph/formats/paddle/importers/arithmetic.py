"""Adapters for constants, activations, products and reductions."""

from __future__ import annotations

import math
from typing import Any

from gpugraph.core.dtypes import VarType
from gpugraph.formats.paddle.importers.builder import (
    Builder,
    Computed,
    ImportedVar,
    Unsupported,
    element_type,
)
from gpugraph.formats.paddle.importers.node import Node, Result, adapter, front_axis, renamed

renamed("softmax", "softmax", "data_format")
renamed("share_data", "assign")
renamed("memcpy", "assign", "dst_place_type")
renamed("memcpy_d2h", "assign", "dst_place_type")
renamed("memcpy_h2d", "assign", "dst_place_type")
renamed("fill_zeros_like", "fill_any_like")
renamed("minus", "elementwise_sub")
renamed("silu", "swish")
renamed("cross_entropy2", "cross_entropy")


# Constants


@adapter("fill_constant", "fill_constant_batch_size_like", "empty")
def _fill(g: Builder, n: Node) -> Result:
    # The text is exact where the float32 attribute is not.
    if text := n.get("str_value", "str", ""):
        try:
            n.attrs["value"] = int(text) if text.lstrip("-").isdigit() else float(text)
        except ValueError:
            raise Unsupported(f"str_value is {text[:40]!r}, expected a number") from None
    n.attrs["shape"] = n.sizes("shape", "ShapeTensorList", "ShapeTensor") or [1]
    results = n.direct(g, n.type.replace("empty", "fill_constant"))
    value = g.steps[-1].attrs.get("value", 0)
    if not results["Out"][0].is_float and not abs(value) <= 2**63:
        raise Unsupported(f"value is {value}, expected an integer")
    return results


@adapter("fill_any_like", "fill_any")
def _fill_like(g: Builder, n: Node) -> Result:
    dtype = n.get("dtype", "int", -1)
    x = n.input() if dtype < 0 else g.cast(n.input(), element_type(dtype))
    value = n.attrs.pop("value", 0.0)
    if not isinstance(value, Computed):
        return g.op("fill_any_like", x, value=value)
    return g.op("elementwise_add", g.op("fill_any_like", x), g.cast(value.values[0], x.dtype))


@adapter("assign_value")
def _assign_value(g: Builder, n: Node) -> Result:
    dtype, values = element_type(n.get("dtype", "int")), []
    for kind in ("", "bool_", "int32_", "int64_", "fp32_", "fp64_"):
        values += n.get(f"{kind}values", "Sequence[float]", [])
    shape = n.get("shape", "Sequence[int]", [len(values)]) or [1]
    if math.prod(shape) != len(values):
        raise Unsupported(f"{len(values)} values for shape {shape}")
    if dtype == VarType.FP64:
        # Paddle 1.8 has no list of doubles.
        return g.op("reshape2", g.joined([g.number(v, dtype) for v in values]), shape=shape)
    lists = {VarType.INT32: "int32_values", VarType.INT64: "int64_values"}
    held = dtype if dtype in lists else VarType.FP32
    attrs = {"shape": shape, "dtype": int(held), lists.get(held, "fp32_values"): values}
    return g.cast(g.op("assign_value", **attrs), dtype)


@adapter("range")
def _range(g: Builder, n: Node) -> Result:
    bounds = [n.input(slot) for slot in ("Start", "End", "Step")]
    dtype = n.get("dtype", "int", int(bounds[0].dtype))
    return g.op("range", *(g.cast(bound, element_type(dtype)) for bound in bounds))


def _linspace(g: Builder, n: Node) -> ImportedVar:
    """As in Paddle, the second half counts back from the end, which is therefore exact."""
    dtype = element_type(n.get("dtype", "int", int(n.peek("Start").dtype)))
    start, stop = (g.cast(g.cast(n.input(s), dtype), VarType.FP64) for s in ("Start", "Stop"))
    count = g.cast(n.input("Num"), VarType.FP64)
    ahead, one = g.counting(count), g.number(1, VarType.FP64)
    gaps = g.op("elementwise_max", g.op("elementwise_sub", count, one), one)
    step = g.op("elementwise_div", g.op("elementwise_sub", stop, start), gaps)
    behind = g.op("elementwise_sub", ahead, gaps)
    first, second = (
        g.op("elementwise_add", g.op("elementwise_mul", steps, step), origin)
        for steps, origin in ((ahead, start), (behind, stop))
    )
    early = g.op("less_than", ahead, g.op("scale", gaps, scale=0.5))
    return g.cast(g.op("where", early, first, second), dtype)


adapter("linspace")(_linspace)


@adapter("logspace")
def _logspace(g: Builder, n: Node) -> Result:
    dtype = element_type(n.get("dtype", "int", int(VarType.FP32)))
    base, n.attrs["dtype"] = g.cast(n.input("Base"), VarType.FP64), int(VarType.FP64)
    return g.cast(g.op("elementwise_pow", base, _linspace(g, n)), dtype)


# Elementwise functions


@adapter("celu")
def _celu(g: Builder, n: Node) -> Result:
    x, alpha = n.input(), n.get("alpha", "float", 1.0)
    if alpha == 0:
        raise Unsupported("alpha is 0, and it divides by that")
    below = g.op("elementwise_min", x, g.number(0, x.dtype))
    curve = g.op("scale", g.op("exp", g.op("scale", below, scale=1 / alpha)), bias=-1.0)
    return g.op("elementwise_add", g.op("relu", x), g.op("scale", curve, scale=alpha))


@adapter("hard_shrink")
def _hard_shrink(g: Builder, n: Node) -> Result:
    """Paddle 3 keeps a value that equals the threshold."""
    if n.release < (3, 0):
        return n.direct(g, n.type)
    x = n.input()
    small = g.op("less_than", g.op("abs", x), g.number(n.get("threshold", "float", 0.5), x.dtype))
    return g.op("where", small, g.op("fill_any_like", x), x)


@adapter("thresholded_relu")
def _thresholded(g: Builder, n: Node) -> Result:
    if not (value := n.get("value", "float", 0.0)):
        return n.direct(g, n.type)
    x = n.input()
    kept = g.op("greater_than", x, g.number(n.get("threshold", "float", 1.0), x.dtype))
    return g.op("where", kept, x, g.op("fill_any_like", x, value=value))


def rounded(g: Builder, x: ImportedVar, release: tuple[int, int]) -> ImportedVar:
    """Paddle 3 rounds halves to the even number, where ours go away from zero."""
    away = g.op("round", x)
    if release < (3, 0):
        return away
    tie = g.op("equal", g.op("abs", g.op("elementwise_sub", x, away)), g.number(0.5, x.dtype))
    even = g.op("scale", g.op("round", g.op("scale", x, scale=0.5)), scale=2.0)
    return g.op("where", tie, even, away)


@adapter("round")
def _round(g: Builder, n: Node) -> Result:
    if not (x := n.input()).is_float:
        n.ignore("decimals")
        return x
    if not (digits := n.get("decimals", "int", 0)):
        return rounded(g, x, n.release)
    unit = g.number(10.0 ** min(abs(digits), 300), x.dtype)
    there, back = ("mul", "div") if digits > 0 else ("div", "mul")
    whole = rounded(g, g.op(f"elementwise_{there}", x, unit), n.release)
    return g.op(f"elementwise_{back}", whole, unit)


@adapter("floor", "ceil")
def _whole(g: Builder, n: Node) -> Result:
    return n.direct(g, n.type) if n.peek().is_float or n.release < (2, 0) else n.input()


@adapter(
    *("exp", "log", "log1p", "sqrt", "rsqrt", "reciprocal", "sigmoid", "erf", "tanh"),
    *("sin", "cos", "asin", "acos", "atan"),
)
def _of_integers_too(g: Builder, n: Node) -> Result:
    if n.release >= (2, 0) and not n.peek().is_float:
        n.inputs["X"] = [g.cast(n.input(), VarType.FP32)]
    return n.direct(g, n.type)


@adapter("logical_and", "logical_or", "logical_xor", "logical_not")
def _logical(g: Builder, n: Node) -> Result:
    """Paddle 2 takes any number but 0 for true."""
    n.inputs = {slot: [g.cast(x, VarType.BOOL) for x in xs] for slot, xs in n.inputs.items()}
    return n.direct(g, n.type)


@adapter("softplus")
def _softplus(g: Builder, n: Node) -> Result:
    beta, threshold = n.get("beta", "float", 1.0), n.get("threshold", "float", 20.0)
    x = n.input()
    if beta == 0:
        raise Unsupported("beta is 0, and it divides by that")
    scaled = x if beta == 1 else g.op("scale", x, scale=beta)
    out = g.op("softplus", scaled)
    out = out if beta == 1 else g.op("scale", out, scale=1 / beta)
    if threshold >= 20:  # from there on the curve is the line, in float32
        return out
    return g.op("where", g.op("greater_than", scaled, g.number(threshold, x.dtype)), x, out)


@adapter("log_softmax")
def _log_softmax(g: Builder, n: Node) -> Result:
    x = n.input()
    along: dict[str, Any] = {"dim": [n.axis("axis", x.rank, -1)], "keep_dim": True}
    shifted = g.op("elementwise_sub", x, g.op("reduce_max", x, **along))
    total = g.op("reduce_sum", g.op("exp", shifted), **along)
    return g.op("elementwise_sub", shifted, g.op("log", total))


@adapter("dropout")
def _dropout(g: Builder, n: Node) -> Result:
    if n.attrs.get("is_test"):
        n.ignore("Seed")
    return n.direct(g, "dropout")


@adapter("elementwise_mod", "elementwise_floordiv")
def _integer_division(g: Builder, n: Node) -> Result:
    """Ours round toward zero. Paddle 2.0 changed that for remainders, and 2.6 for quotients."""
    quotient = n.type == "elementwise_floordiv"
    x, y, axis = n.input(), n.input("Y"), n.get("axis", "int", -1)
    if quotient and x.is_float:
        if n.release < (2, 6):
            raise Unsupported("it divides floats, which Paddle allows only from 2.6 on")
        return g.op("floor", g.op("elementwise_div", x, y, axis=axis))
    if n.release < ((2, 6) if quotient else (2, 0)) or x.is_float:
        return g.op(n.type, x, y, axis=axis)
    rest = g.op("elementwise_add", g.op("elementwise_mod", x, y, axis=axis), y, axis=-1)
    rest = g.op("elementwise_mod", rest, y)
    if axis != -1 and x.rank != y.rank:
        raise Unsupported(f"it is supported, but not with axis={axis} for integers")
    return g.op(n.type, g.op("elementwise_sub", x, rest), y) if quotient else rest


@adapter("elementwise_mul", "elementwise_add")
def _on_masks(g: Builder, n: Node) -> Result:
    if n.peek().dtype != VarType.BOOL:
        return n.direct(g, n.type)
    x, y = (g.cast(n.input(slot), VarType.INT32) for slot in "XY")
    return g.cast(g.op(n.type, x, y, axis=n.get("axis", "int", -1)), VarType.BOOL)


@adapter("equal", "not_equal")
def _equal(g: Builder, n: Node) -> Result:
    """Paddle 3 compares floats exactly, where ours allow a difference of 1e-8."""
    if n.release < (3, 0) or not n.peek().is_float:
        return n.direct(g, n.type)
    x, y = n.input(), n.input("Y")
    same = g.op("logical_and", g.op("less_equal", x, y), g.op("greater_equal", x, y))
    return same if n.type == "equal" else g.op("logical_not", same)


# Products


@adapter("matmul_v2")
def _matmul(g: Builder, n: Node) -> Result:
    x, y = n.input(), n.input("Y")
    flip_x, flip_y = n.get("trans_x", "bool", False), n.get("trans_y", "bool", False)
    factors = [v if v.is_float else g.cast(v, VarType.FP64) for v in (x, y)]
    out = g.op(
        "matmul", *factors, transpose_X=flip_x and x.rank > 1, transpose_Y=flip_y and y.rank > 1
    )
    return out if x.is_float else g.cast(out, x.dtype)


@adapter("linear_v2")
def _linear(g: Builder, n: Node) -> Result:
    flip = n.get("transpose_weight", "bool", False)
    product = g.op("matmul", n.input(), n.input("W"), transpose_Y=flip)
    return g.op("elementwise_add", product, n.input("Bias"))


@adapter("fc")
def _fc(g: Builder, n: Node) -> Result:
    columns = n.get("in_num_col_dims", "int", 1)
    out = g.op("mul", n.input("Input"), n.input("W"), x_num_col_dims=columns)
    for bias in n.many("Bias"):
        out = g.op("elementwise_add", out, bias)
    if n.attrs.get("activation_type") == "relu":
        n.ignore("activation_type")
        return g.op("relu", out)
    return out


# Reductions

#: The releases from which sums of these types are int64.
_SUMS_IN_INT64 = {VarType.BOOL: (2, 0), VarType.INT32: (2, 6)}


@adapter(*(f"reduce_{how}" for how in ("sum", "mean", "prod", "max", "min", "all", "any")))
def _reduce(g: Builder, n: Node) -> Result:
    x, dtype = n.input(), n.get("out_dtype", "int", -1)
    n.ignore("in_dtype")
    if dtype >= 0:
        x = g.cast(x, element_type(dtype))
    elif n.type == "reduce_sum" and n.release >= _SUMS_IN_INT64.get(x.dtype, (math.inf,)):
        x = g.cast(x, VarType.INT64)
    elif n.type in ("reduce_all", "reduce_any"):
        x = g.cast(x, VarType.BOOL)
    axes = n.get("dim", "Sequence[int]", [0])
    whole = n.get("reduce_all", "bool", False) or not axes
    keep = n.get("keep_dim", "bool", False)
    return g.op(n.type, x, dim=axes or [0], keep_dim=keep, reduce_all=whole)


@adapter("logsumexp")
def _log_sum_exp(g: Builder, n: Node) -> Result:
    x, axes = n.input(), n.get("axis", "Sequence[int]", [0])
    along = {"dim": axes or [0], "reduce_all": n.get("reduce_all", "bool", False) or not axes}
    keep = n.get("keepdim", "bool", False)
    top = g.op("reduce_max", x, keep_dim=True, **along)
    powers = g.op("exp", g.op("elementwise_sub", x, top))
    total = g.op("log", g.op("reduce_sum", powers, keep_dim=keep, **along))
    return g.op("elementwise_add", total, top if keep else g.op("reduce_max", top, **along))


def flattened_if_asked(g: Builder, n: Node) -> ImportedVar:
    if not n.get("flatten", "bool", False):
        return n.input()
    n.attrs["axis"] = 0
    return g.op("reshape2", n.input(), shape=[-1])


@adapter("arg_max", "arg_min")
def _arg_extreme(g: Builder, n: Node) -> Result:
    rank, x = n.peek().rank, flattened_if_asked(g, n)
    keep, dtype = n.get("keepdims", "bool", False), n.get("dtype", "int", -1)
    out = g.op(n.type, x, axis=n.get("axis", "int"), keepdims=keep)
    if keep and rank != x.rank:
        out = g.op("reshape2", out, shape=[1] * rank)
    return out if dtype < 0 else g.cast(out, element_type(dtype))


@adapter("cumsum")
def _cumsum(g: Builder, n: Node) -> Result:
    n.inputs["X"] = [flattened_if_asked(g, n)]
    return n.direct(g, "cumsum")


@adapter("argsort")
def _argsort(g: Builder, n: Node) -> Result:
    n.ignore("stable")  # ours always is
    return n.direct(g, "argsort")


@adapter("top_k_v2")
def _top_k(g: Builder, n: Node) -> Result:
    x = n.input()
    axis, last = n.axis("axis", x.rank, -1), x.rank - 1
    n.ignore("sorted")
    n.override("k", "K")
    largest, rows = n.get("largest", "bool", True), g.swapped(x, axis, last)
    rows = rows if largest else g.op("scale", rows, scale=-1.0)
    best, index = g.results("top_k", rows, k=n.attrs.pop("k", 1))
    best = best if largest else g.op("scale", best, scale=-1.0)
    return {"Out": g.swapped(best, axis, last), "Indices": g.swapped(index, axis, last)}


@adapter("p_norm")
def _p_norm(g: Builder, n: Node) -> Result:
    x, order = g.op("abs", n.input()), n.get("porder", "float", 2.0)
    n.ignore("epsilon")  # only its gradient uses it
    along = {
        "dim": [front_axis(n.get("axis", "int", -1), x.rank)],
        "keep_dim": n.get("keepdim", "bool", False),
        "reduce_all": n.get("asvector", "bool", False),
    }
    if order == 0:
        return g.op("reduce_sum", g.op("sign", x), **along)
    if math.isinf(order):
        return g.op("reduce_max" if order > 0 else "reduce_min", x, **along)
    return g.op("pow", g.op("reduce_sum", g.op("pow", x, factor=order), **along), factor=1 / order)
