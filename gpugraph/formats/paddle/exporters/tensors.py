"""Rewrites of the rarer operators on tensors, and their names and attributes in Paddle 2."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from gpugraph.core.dtypes import VarType
from gpugraph.formats.paddle.exporters.builder import Builder, Inexpressible
from gpugraph.formats.paddle.exporters.rewrites import END, input_and_output, rewrite
from gpugraph.graph.program import Op

#: By our type: Paddle 2's, and the attributes that it renames.
_RENAMED = {
    "flip": ("flip", {"dims": "axis"}),
    "reverse": ("flip", {}),
    "roll": ("roll", {"dims": "axis"}),
    "trace": ("trace", {"dim1": "axis1", "dim2": "axis2"}),
}


def renamed(b: Builder, op: Op) -> Op:
    """A finished operator in Paddle 2's terms."""
    type, names = _RENAMED.get(op.type, (op.type, {}))
    attrs = {names.get(name, name): value for name, value in op.attrs.items()}
    if type == "linspace":
        attrs["dtype"] = int(b.dtype(op.output("Out")[0]))
    return replace(op, type=type, attrs=attrs)


@rewrite("random_crop")
def _unsaved(b: Builder, op: Op) -> bool:
    raise Inexpressible("it is for training, and Paddle would want a variable for its seed")


@rewrite("soft_relu")
def _soft_relu(b: Builder, op: Op) -> bool:
    x, out = input_and_output(op)
    b.emit("softplus", b.emit("clip", x, min=-(most := op.attr("threshold")), max=most), out=out)
    return True


@rewrite("hard_shrink")
def _hard_shrink(b: Builder, op: Op) -> bool:
    """Paddle 3 keeps a value that equals the threshold; 1.8 is wrong if that is negative."""
    if not b.modern and op.attr("threshold") >= 0:
        return False
    x, out = input_and_output(op)
    small = b.emit("less_equal", b.emit("abs", x), b.number(op.attr("threshold"), b.dtype(x)))
    b.emit("where", small, b.emit("fill_any_like", x), x, out=out)
    return True


@rewrite("increment")
def _increment(b: Builder, op: Op) -> bool:
    """Paddle 3's changes its input."""
    x, out = input_and_output(op)
    b.emit("elementwise_add", x, b.number(op.attr("step"), b.dtype(x)), out=out)
    return True


@rewrite("gather_nd")
def _gather_nd(b: Builder, op: Op) -> bool:
    """Paddle 1.8 wants an index of two axes or more."""
    x, index = op.input_arg_names
    if b.modern or b.rank(index) > 1:
        return False
    picked = b.emit("gather_nd", x, b.emit("unsqueeze2", index, axes=[0]))
    if b.shape(index)[0] < b.rank(x):
        b.emit("squeeze2", picked, out=op.output("Out")[0], axes=[0])
    else:
        b.emit("assign", picked, out=op.output("Out")[0])
    return True


@rewrite("dot")
def _dot(b: Builder, op: Op) -> bool:
    """Paddle 2's drops the last axis."""
    product = b.emit("elementwise_mul", *op.input_arg_names)
    b.emit("reduce_sum", product, out=op.output("Out")[0], dim=[-1], keep_dim=True)
    return True


@rewrite("clip_by_norm")
def _clip_by_norm(b: Builder, op: Op) -> bool:
    """Paddle 1.8 turns zeros into NaN."""
    (x, out), most = input_and_output(op), op.attr("max_norm")
    length = b.emit("sqrt", b.emit("reduce_sum", b.emit("square", x), reduce_all=True))
    excess = b.scale(b.emit("elementwise_max", length, b.number(most, b.dtype(x))), 1 / most)
    b.emit("elementwise_div", x, excess, out=out)
    return True


@rewrite("norm")
def _norm(b: Builder, op: Op) -> bool:
    """Paddle 3's predictor leaves out the second result."""
    if not (b.modern and b.read.intersection(op.output("Norm"))):
        return False
    squares = b.emit("square", x := op.input("X")[0])
    total = b.emit("reduce_sum", squares, dim=[op.attr("axis") % b.rank(x)], keep_dim=True)
    length = b.emit("sqrt", b.scale(total, bias=op.attr("epsilon")), out=op.output("Norm")[0])
    for out in op.output("Out"):
        b.emit("elementwise_div", x, length, out=out)
    return True


@rewrite("size")
def _size(b: Builder, op: Op) -> bool:
    """Paddle 1.8 has none for int64."""
    x, out = input_and_output(op)
    return b.dtype(x) == VarType.INT64 and bool(b.emit("size", b.cast(x, VarType.INT32), out=out))


@rewrite("cos_sim")
def _cos_sim(b: Builder, op: Op) -> bool:
    if not b.modern:
        return False
    rows = [b.emit("flatten2", op.input(slot), axis=1) for slot in "XY"]
    along: dict[str, Any] = {"dim": [1], "keep_dim": True}
    lengths = []
    for slot, x in zip(("XNorm", "YNorm"), rows, strict=True):
        total = b.emit("reduce_sum", b.emit("square", x), **along)
        total = b.emit("elementwise_add", total, b.scale(b.compare("less_equal", total, 0), 1e-8))
        lengths.append(b.emit("sqrt", total, out=next(iter(op.output(slot)), "")))
    products = b.emit("reduce_sum", b.emit("elementwise_mul", *rows), **along)
    b.emit(
        "elementwise_div", products, b.emit("elementwise_mul", *lengths), out=op.output("Out")[0]
    )
    return True


# Paddle's test for equality has a tolerance, and may fail for infinities. These compare order.


def _is_number(b: Builder, x: str) -> str:
    return b.emit("less_equal", x, x)


def _is_finite(b: Builder, x: str) -> str:
    size = b.emit("abs", x)
    return b.emit("less_than", size, b.number(math.inf, b.dtype(x)))


def _flat(b: Builder, x: str) -> str:
    return b.emit("reshape2", x, shape=[-1])


@rewrite("isnan", "isinf", "isfinite")
def _any_special(b: Builder, op: Op) -> bool:
    if not b.modern:
        return False
    x, out = input_and_output(op)
    x = _flat(b, x if b.dtype(x) == VarType.FP64 else b.cast(x, VarType.FP32))
    if op.type == "isfinite":
        b.emit("reduce_all", _is_finite(b, x), out=out, keep_dim=True)
        return True
    wanted = b.emit("logical_not", _is_number(b, x))
    if op.type == "isinf":
        wanted = b.emit("logical_xor", _is_number(b, x), _is_finite(b, x))
    b.emit("reduce_any", wanted, out=out, keep_dim=True)
    return True


@rewrite("allclose")
def _allclose(b: Builder, op: Op) -> bool:
    """Paddle 1.8 takes an infinity to be close to anything but itself."""
    x, y = (_flat(b, *op.input(slot)) for slot in ("Input", "Other"))
    reach = b.scale(b.emit("abs", y), op.attr("rtol"), op.attr("atol"))
    near = b.emit("less_equal", b.emit("abs", b.emit("elementwise_sub", x, y)), reach)
    same = b.emit("logical_and", b.emit("less_equal", x, y), b.emit("less_equal", y, x))
    close = b.emit("logical_or", b.emit("logical_and", near, _is_finite(b, y)), same)
    if op.attr("equal_nan"):
        either = b.emit("logical_or", _is_number(b, x), _is_number(b, y))
        close = b.emit("logical_or", close, b.emit("logical_not", either))
    b.emit("reduce_all", close, out=op.output("Out")[0], reduce_all=True)
    return True


@rewrite("diag")
def _diag(b: Builder, op: Op) -> bool:
    x, out = input_and_output(op)
    return b.modern and bool(b.emit("diag_embed", x, out=out))


@rewrite("trace")
def _trace(b: Builder, op: Op) -> bool:
    """Paddle 1.8 reads past the matrix if the diagonal lies outside it."""
    (x,) = op.input("Input")
    first, second = sorted(op.attr(name) % b.rank(x) for name in ("dim1", "dim2"))
    length = b.shape(x)[second if op.attr("offset") > 0 else first]
    if 0 <= length <= abs(op.attr("offset")):
        raise Inexpressible("its diagonal lies outside the matrix")
    b.add(replace(op, attrs={**op.attrs, "dim1": first, "dim2": second}))
    return True


@rewrite("crop")
def _crop(b: Builder, op: Op) -> bool:
    """`crop_tensor` is in every release, and takes -1 on any axis."""
    inputs = {slot: names for slot, names in op.inputs.items() if slot != "Y"}
    attrs = op.all_attrs()
    if like := op.input("Y"):
        inputs["Shape"], attrs["shape"] = [b.emit("shape", like)], [-1] * b.rank(like[0])
    b.add(Op("crop_tensor", inputs, op.outputs, attrs))
    return True


@rewrite("pad_constant_like")
def _pad_constant_like(b: Builder, op: Op) -> bool:
    """For Paddle 2, a block of the value is joined to one axis after another."""
    if not b.modern:
        return False
    (x,), (y,), (out,) = op.input("X"), op.input("Y"), op.output("Out")
    filled = b.emit("fill_any_like", x, value=op.attr("pad_value"), dtype=int(b.dtype(y)))
    rank, sizes = b.rank(x), b.emit("shape", y)
    for axis in range(rank):
        # The block spans X on the axes that are done, and Y on those to come.
        block = filled
        for other in range(axis, rank):
            length = b.part(sizes, 0, other, other + 1)
            slot = "StartsTensor" if other == axis else "EndsTensor"
            attrs = {"axes": [other], "starts": [0], "ends": [END]}
            cut = b.fresh("tmp", (-1,) * rank, b.dtype(y))
            b.add(Op("slice", {"Input": [block], slot: [length]}, {"Out": [cut]}, attrs))
            block = cut
        y = b.emit("concat", [y, block], axis=axis, out=out if axis == rank - 1 else "")
    return True


@rewrite("multiplex")
def _multiplex(b: Builder, op: Op) -> bool:
    """Paddle reads the choices as int32."""
    b.add(replace(op, inputs={**op.inputs, "Ids": [b.cast(op.input("Ids")[0], VarType.INT32)]}))
    return True


@rewrite("scatter")
def _scatter(b: Builder, op: Op) -> bool:
    """Paddle 1.8 takes only a vector of rows."""
    b.add(replace(op, inputs={**op.inputs, "Ids": [_flat(b, *op.input("Ids"))]}))
    return True


@rewrite("cvm")
def _cvm(b: Builder, op: Op) -> bool:
    if not b.modern:
        return False
    (x,), (out,) = op.input("X"), op.output("Y")
    bounds = (0, 1), (1, 2), (2, END)
    *counts, rest = (b.part(x, 1, i, j) for i, j in bounds)
    shows, clicks = (b.emit("log1p", count) for count in counts)
    front = [shows, b.emit("elementwise_sub", clicks, shows)] if op.attr("use_cvm") else []
    b.emit("concat", [*front, rest], axis=1, out=out)
    return True
