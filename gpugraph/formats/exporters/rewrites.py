"""Spells out the operators to which the target would give another result than ours.

A rewrite returns False to leave its operator as it is.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace

from gpugraph.core.dtypes import VarType
from gpugraph.formats.exporters.builder import Builder, Inexpressible
from gpugraph.graph.program import Op
from gpugraph.ops.norms import channel_axis, uses_batch_statistics

Rewrite = Callable[[Builder, Op], bool]
REWRITES: dict[str, Rewrite] = {}
#: A position past the end of any axis.
END = 2**31 - 1
_FLOATS = (VarType.FP16, VarType.FP32, VarType.FP64)


def _rewrite(*types: str) -> Callable[[Rewrite], Rewrite]:
    def register(function: Rewrite) -> Rewrite:
        REWRITES.update(dict.fromkeys(types, function))
        return function

    return register


def _ends(op: Op) -> tuple[str, str]:
    """The input and the output of an operator that has one of each."""
    return op.input_arg_names[0], op.output_arg_names[0]


def _with(b: Builder, op: Op, **attrs: object) -> bool:
    b.add(replace(op, attrs={**op.attrs, **attrs}))
    return True


@_rewrite("leaky_relu", "elu")
def _steep_rectifier(b: Builder, op: Op) -> bool:
    """Paddle takes the larger of the two branches, which is right only for a gentle slope."""
    x, out = _ends(op)
    if 0 <= op.attr("alpha") <= 1:
        return False
    below = b.scale(b.emit("relu", b.scale(x, -1)), -1)
    below = b.emit("elu", below) if op.type == "elu" else below
    b.emit("elementwise_add", b.emit("relu", x), b.scale(below, op.attr("alpha")), out=out)
    return True


@_rewrite("relu6", "hard_swish", "swish")
def _tuned_activation(b: Builder, op: Op) -> bool:
    """Paddle 2 ignores their attributes."""
    x, out = _ends(op)
    attrs = op.all_attrs()
    if not b.modern or attrs == replace(op, attrs={}).all_attrs():
        return False
    if op.type == "relu6":
        b.emit("clip", x, out=out, min=0.0, max=attrs["threshold"])
    elif op.type == "swish":
        b.emit("elementwise_mul", x, b.emit("sigmoid", b.scale(x, attrs["beta"])), out=out)
    else:
        gate = b.emit("clip", b.scale(x, bias=attrs["offset"]), min=0.0, max=attrs["threshold"])
        b.emit("elementwise_mul", x, b.scale(gate, 1 / attrs["scale"]), out=out)
    return True


@_rewrite("round")
def _round(b: Builder, op: Op) -> bool:
    """Halves go away from 0."""
    x, out = _ends(op)
    size = b.emit("abs", x)
    whole = b.emit("floor", size)
    carry = b.compare("greater_equal", b.emit("elementwise_sub", size, whole), 0.5)
    b.emit("elementwise_mul", b.emit("elementwise_add", whole, carry), b.emit("sign", x), out=out)
    return True


def _broadcast(b: Builder, x: str, other: str, axis: int = -1) -> str:
    return b.emit("elementwise_add", x, b.emit("fill_any_like", other, value=0.0), axis=axis)


@_rewrite("logical_and", "logical_or", "logical_xor")
def _logical(b: Builder, op: Op) -> bool:
    """They do not broadcast in Paddle 1.8."""
    (x,), (y,) = op.input("X"), op.input("Y")
    if b.modern or b.shape(x) == b.shape(y):
        return False
    b.add(replace(op, inputs={"X": [_broadcast(b, x, y)], "Y": [_broadcast(b, y, x)]}))
    return True


@_rewrite(
    *(f"elementwise_{name}" for name in ("add", "sub", "mul", "div", "pow", "max", "min")),
    *("elementwise_mod", "elementwise_floordiv", "equal", "not_equal", "less_than"),
    *("less_equal", "greater_than", "greater_equal"),
)
def _binary(b: Builder, op: Op) -> bool:
    (x,), (y,), (out,) = op.input("X"), op.input("Y"), op.output("Out")
    axis, rank = op.attr("axis"), max(b.rank(x), b.rank(y))
    swapped = b.rank(x) < b.rank(y)
    small = x if swapped else y
    if axis != -1 and axis + b.rank(small) > rank:
        # Only lengths of 1 may hang over the end.
        small = b.emit("reshape2", small, shape=[0] * (rank - axis))
    compares = not op.type.startswith("elementwise_")
    if b.rank(small) < rank and (swapped or (compares and axis != -1)):
        # Paddle 1.8 may exchange the operands if X has fewer axes; 2 has no axis in comparisons.
        start = rank - b.rank(small) if axis == -1 else axis
        added = [*range(start), *range(start + b.rank(small), rank)]
        small = b.emit("unsqueeze2", small, axes=added)
    x, y = (small, y) if swapped else (x, small)
    axis = -1 if b.rank(small) == rank else axis
    unsure = not b.is_probed(out) and set(b.shape(y)) != {1}
    if compares and not b.modern and (unsure or b.shape(x) != b.shape(out)):
        # In Paddle 1.8 the result has the shape of X.
        x = _broadcast(b, x, y, axis)
    if b.modern and b.dtype(x) not in _FLOATS and op.type.endswith(("_mod", "_floordiv")):
        # Paddle 2 rounds these down, and only its plain division toward zero.
        if op.type == "elementwise_floordiv":
            b.emit("elementwise_div", x, y, out=out, axis=axis)
        else:
            quotient = b.emit("elementwise_div", x, y, axis=axis)
            b.emit("elementwise_sub", x, b.emit("elementwise_mul", quotient, y, axis=axis), out=out)
    elif b.modern and op.type in ("equal", "not_equal") and b.dtype(x) in _FLOATS[1:]:
        # Paddle 3 allows no difference of 1e-8.
        gap = b.emit("abs", b.emit("elementwise_sub", x, y, out=b.like(out, b.dtype(x))))
        limit = b.emit("fill_constant", shape=[1], dtype=int(b.dtype(x)), value=1e-8)
        near = b.emit("less_than", gap, limit, out=b.like(out, VarType.BOOL))
        same = b.emit("equal", x, y, out=b.like(out, VarType.BOOL))
        either = b.emit("logical_or", near, same, out=out if op.type == "equal" else "")
        if op.type == "not_equal":
            b.emit("logical_not", either, out=out)
    else:
        b.emit(op.type, x, y, out=out, axis=axis)
    return True


@_rewrite(*(f"reduce_{how}" for how in ("sum", "mean", "prod", "max", "min", "all", "any")))
def _reduction(b: Builder, op: Op) -> bool:
    """Paddle 1.8 is wrong when every axis is listed, and reads no axes as all."""
    x, out = _ends(op)
    rank = b.rank(x)
    axes = sorted(range(rank) if op.attr("reduce_all") else {a % rank for a in op.attr("dim")})
    if not axes:
        b.emit("assign", x, out=out)
        return True
    if not b.modern and rank > 4 and len(axes) < rank:
        raise Inexpressible("Paddle 1.8 reduces tensors of more than four axes wrongly")
    return _with(b, op, dim=axes, reduce_all=len(axes) == rank)


def _clamped(position: int) -> int:
    return max(-END, min(position, END))


def _computed_slice(b: Builder, op: Op) -> bool:
    """A slice whose bounds are tensors."""
    (x,), (out,) = op.input("Input"), op.output("Out")
    axes = [axis % b.rank(x) for axis in op.attr("axes")]
    steps = op.attr("strides") if op.type == "strided_slice" else [1] * len(axes)
    dropped = op.attr("decrease_axis")
    if any(slot.startswith("Strides") for slot in op.inputs) or min(steps) < 1:
        raise Inexpressible("its bounds are computed, and its strides are not fixed and positive")
    if dropped and max(steps) > 1:
        raise Inexpressible("its bounds are computed, and it both steps and drops axes")
    attrs = {"axes": axes, "decrease_axis": dropped}
    for name in ("starts", "ends"):
        computed = any(slot.startswith(name.title()) for slot in op.inputs)
        attrs[name] = [-1] * len(axes) if computed else list(map(_clamped, op.attr(name)))
    cut = out if max(steps) == 1 else b.fresh("tmp", (-1,) * b.rank(x), b.dtype(x))
    b.add(Op("slice", op.inputs, {"Out": [cut]}, attrs))
    if cut != out:
        bounds = {"starts": [0] * len(axes), "ends": [END // 2] * len(axes)}
        b.emit("strided_slice", cut, out=out, axes=axes, strides=steps, **bounds)
    return True


@_rewrite("slice", "strided_slice")
def _slice(b: Builder, op: Op) -> bool:
    """Paddle's strided slices clamp and count wrongly, so they get only whole axes to step over."""
    if len(op.input_arg_names) > 1:
        return _computed_slice(b, op)
    x, out = _ends(op)
    rank = b.rank(x)
    axes = [axis % rank for axis in op.attr("axes")]
    dropped = sorted(axis % rank for axis in op.attr("decrease_axis"))
    steps = op.attr("strides") if op.type == "strided_slice" else [1] * len(axes)
    starts, ends, backward, stepped = [], [], [], {}
    for axis, start, end, step in zip(axes, op.attr("starts"), op.attr("ends"), steps, strict=True):
        if axis in dropped:
            end, step = (start + 1) or END, 1
        elif step < 0:
            backward.append(axis)
            start, end, step = -1 - start, END if end == -1 else -1 - end, -step
        starts.append(_clamped(start))
        ends.append(_clamped(end))
        if step > 1:
            stepped[axis] = step
    for axis in backward:
        x = b.emit("strided_slice", x, axes=[axis], starts=[-1], ends=[-END], strides=[-1])
    for axis, step in stepped.items():
        at = axes.index(axis)
        x = b.emit("slice", x, axes=[axis], starts=[starts[at]], ends=[ends[at]])
        x = b.emit("strided_slice", x, axes=[axis], starts=[0], ends=[END // 2], strides=[step])
        starts[at], ends[at] = 0, END
    if axes:
        b.emit("slice", x, out=out, axes=axes, starts=starts, ends=ends, decrease_axis=dropped)
    else:
        b.emit("assign", x, out=out)
    return True


def _spread_like(b: Builder, x: str, other: str) -> str:
    """`x`, with its batch axes broadcast against those of `other`."""
    rank = b.rank(other)
    corner = b.emit("slice", other, axes=[rank - 2, rank - 1], starts=[0, 0], ends=[1, 1])
    return _broadcast(b, x, corner)


@_rewrite("matmul")
def _matmul(b: Builder, op: Op) -> bool:
    """This operator does not broadcast batch axes in any Paddle."""
    (x,), (y,) = op.input("X"), op.input("Y")
    if min(b.rank(x), b.rank(y)) < 3 or b.shape(x)[:-2] == b.shape(y)[:-2]:
        return False
    b.add(replace(op, inputs={"X": [_spread_like(b, x, y)], "Y": [_spread_like(b, y, x)]}))
    return True


@_rewrite("softmax_with_cross_entropy")
def _softmax_loss(b: Builder, op: Op) -> bool:
    """Paddle caps the loss at 64."""
    (logits,), (label,) = op.input("Logits"), op.input("Label")
    rank, dtype = b.rank(logits), b.dtype(logits)
    axis = op.attr("axis") % rank

    def reduced(how: str, x: str, out: str = "") -> str:
        return b.emit(how, x, out=out, dim=[axis], keep_dim=True, reduce_all=rank == 1)

    shifted = b.emit("elementwise_sub", logits, reduced("reduce_max", logits))
    powers = b.emit("exp", shifted)
    total = reduced("reduce_sum", powers)
    for out in op.output("Softmax"):
        b.emit("elementwise_div", powers, total, out=out)
    surprise = b.scale(b.emit("elementwise_sub", shifted, b.emit("log", total)), -1)
    # Finite, so that a masked class adds nothing.
    largest = 65504.0 if dtype == VarType.FP16 else 3.4e38
    surprise = b.emit("clip", surprise, min=0.0, max=largest)
    weights = label
    if not op.attr("soft_label"):
        if (classes := b.shape(logits)[axis]) < 0:
            raise Inexpressible("the number of classes is not fixed")
        counted = b.compare("not_equal", label, op.attr("ignore_index"))
        order = [*range(axis), *range(axis + 1, rank), axis]
        column = b.emit("transpose2", b.emit("elementwise_mul", label, counted), axis=order)
        hot = b.emit(
            "one_hot_v2", b.emit("reshape2", column, shape=[0] * (rank - 1) or [1]), depth=classes
        )
        hot = b.cast(hot if rank > 1 else b.emit("reshape2", hot, shape=[classes]), dtype)
        hot = b.emit("transpose2", hot, axis=[order.index(i) for i in range(rank)])
        weights = b.emit("elementwise_mul", hot, b.cast(counted, dtype))
    for out in op.output("Loss"):
        reduced("reduce_sum", b.emit("elementwise_mul", weights, surprise), out)
    return True


@_rewrite("one_hot", "one_hot_v2")
def _one_hot(b: Builder, op: Op) -> bool:
    """Paddle 2 has only the second, in float32, and strict about the range."""
    if not b.modern:
        return False
    if op.input("depth_tensor"):
        raise Inexpressible("its depth is computed")
    x, out = _ends(op)
    depth, lenient = op.attr("depth"), op.attr("allow_out_of_range")
    if lenient:
        inside = b.emit(
            "elementwise_mul", b.compare("greater_equal", x, 0), b.compare("less_than", x, depth)
        )
        x = b.emit("elementwise_mul", x, inside)
    hot = b.emit("one_hot_v2", x, depth=depth)
    if lenient:
        hot = b.emit("elementwise_mul", hot, b.cast(inside, VarType.FP32), axis=0)
    if op.type == "one_hot":
        hot = b.emit("squeeze2", hot, axes=[b.rank(x) - 1])
    b.cast(hot, b.dtype(out), out=out)
    return True


@_rewrite("nearest_interp", "bilinear_interp", "bicubic_interp", "trilinear_interp")
def _resize(b: Builder, op: Op) -> bool:
    """Given a scale, Paddle 2 steps by it, and not by the ratio of the sizes that it leads to."""
    if not b.modern or op.input("OutSize") or op.input("SizeTensor"):
        return False
    (x,), first = op.input("X"), 1 if op.attr("data_layout") == "NHWC" else 2
    if op.type == "trilinear_interp" and not op.input("Scale") and op.attr("scale") <= 0:
        # Paddle 3 would take a lone pixel from the centre, and not from the start.
        for axis, name in enumerate(("out_d", "out_h", "out_w"), first):
            x = b.emit("slice", x, axes=[axis], starts=[0], ends=[1]) if op.attr(name) == 1 else x
        b.add(replace(op, inputs={"X": [x]}))
        return True
    if not op.input("Scale") and (op.attr("scale") <= 0 or op.attr("scale") % 1 == 0):
        return False
    shape = b.emit("shape", x, out=b.fresh("tmp", (b.rank(x),), VarType.INT32))
    image = b.emit("slice", shape, axes=[0], starts=[first], ends=[first + b.rank(x) - 2])
    old = b.cast(image, VarType.FP32)
    scale = op.input("Scale") or b.emit(
        "fill_constant", shape=[1], dtype=int(VarType.FP32), value=op.attr("scale")
    )
    size = b.cast(b.emit("elementwise_mul", old, scale), VarType.INT32)
    b.add(replace(op, inputs={"X": [x], "OutSize": [size]}))
    return True


@_rewrite("expand_as")
def _expand_as(b: Builder, op: Op) -> bool:
    """Paddle 2 lacks it."""
    if not b.modern:
        return False
    (x,), (target,) = op.input("X"), op.input("target_tensor")
    new, old = (
        b.emit("shape", name, out=b.fresh("tmp", (b.rank(x),), VarType.INT32))
        for name in (target, x)
    )
    times = b.emit("elementwise_div", new, old)
    b.add(Op("expand", {"X": [x], "ExpandTimes": [times]}, op.outputs))
    return True


@_rewrite("reshape2")
def _scalar(b: Builder, op: Op) -> bool:
    """Paddle 1.8 cannot reshape to no axes, so there a scalar keeps one."""
    if b.modern or op.attr("shape") or len(op.input_arg_names) > 1:
        return False
    (out,) = op.output("Out")
    b.vars[out] = replace(b.vars[out], shape=(1,))
    return _with(b, op, shape=[1])


@_rewrite("split")
def _split(b: Builder, op: Op) -> bool:
    """Paddle 2 leaves negative axes to its Python side."""
    return _with(b, op, axis=op.attr("axis") % b.rank(op.input("X")[0]))


def _inclusive_mean(b: Builder, op: Op) -> bool:
    """Paddle 2 does not count what overhangs the padding, so that is padded beforehand."""
    x, out = _ends(op)
    attrs, layout = op.all_attrs(), op.attr("data_format")
    if attrs["padding_algorithm"] == "SAME":
        if attrs["ceil_mode"]:
            raise Inexpressible("an inclusive mean with ceil_mode and SAME padding")
        return False
    last = layout.endswith("C")
    image = b.shape(x)[1:-1] if last else b.shape(x)[2:]
    given = [0] * len(image) if attrs["padding_algorithm"] == "VALID" else attrs["paddings"]
    sides = [side for side in given for _ in range(2 * len(image) // len(given))]
    padded = list(sides)
    for axis, (n, k, stride) in enumerate(
        zip(image, attrs["ksize"], attrs["strides"], strict=True)
    ):
        before, after = sides[2 * axis : 2 * axis + 2]
        after += (stride - 1) * attrs["ceil_mode"]
        padded[2 * axis + 1] = after if n < 0 else max(after, k - n - before)
    if padded == sides and sides[::2] == sides[1::2]:
        return False
    attrs |= {"paddings": [0] * len(image), "ceil_mode": False}
    around = [0, 0, *padded, 0, 0] if last else [0, 0, 0, 0, *padded]
    b.emit(op.type, b.emit("pad", x, paddings=around), out=out, **attrs)
    return True


@_rewrite("yolo_box")
def _yolo_box(b: Builder, op: Op) -> bool:
    """Paddle 1.8 takes the grid to be square."""
    height, width = b.shape(op.input("X")[0])[2:]
    if not b.modern and min(height, width) < 0:
        warnings.warn("in Paddle 1.8, yolo_box will be right for square images only", stacklevel=5)
    elif not b.modern and height != width:
        raise Inexpressible(f"its grid is {height} by {width}, but Paddle 1.8 needs a square one")
    return False


@_rewrite("pool2d", "pool3d")
def _pool(b: Builder, op: Op) -> bool:
    sliding = not (op.attr("adaptive") or op.attr("global_pooling"))
    if b.modern and sliding and op.attr("pooling_type") == "avg" and not op.attr("exclusive"):
        return _inclusive_mean(b, op)
    # The operator that takes adaptive maxima in Paddle has no channels-last form.
    if not (adaptive_maximum(op) and op.attr("data_format").endswith("C")):
        return False
    x, out = _ends(op)
    inner = range(1, b.rank(x) - 1)
    first = b.emit("transpose2", x, axis=[0, b.rank(x) - 1, *inner])
    pooled = b.emit(op.type, first, **{**op.attrs, "data_format": "NCHW"})
    b.emit("transpose2", pooled, out=out, axis=[0, *(axis + 1 for axis in inner), 1])
    return True


def adaptive_maximum(op: Op) -> bool:
    pools = op.type in ("pool2d", "pool3d")
    return bool(pools and op.attr("adaptive") and op.attr("pooling_type") == "max")


def trains(op: Op) -> bool:
    """Whether the operator is in training mode."""
    if op.type == "batch_norm":
        flags = "is_test", "use_global_stats", "trainable_statistics"
        return uses_batch_statistics(*map(op.attr, flags))
    return op.type == "dropout" and not op.attr("is_test") and op.attr("dropout_prob") > 0


@_rewrite("batch_norm")
def _batch_norm(b: Builder, op: Op) -> bool:
    """Paddle's predictor would switch one in training mode to the stored statistics."""
    if not trains(op):
        return _with(b, op, is_test=True, use_global_stats=False, trainable_statistics=False)
    (x,), (out,) = op.input("X"), op.output("Y")
    axis = channel_axis(b.rank(x), op.attr("data_layout"))
    others = [i for i in range(b.rank(x)) if i != axis]
    centred = b.emit("elementwise_sub", x, b.emit("reduce_mean", x, dim=others), axis=axis)
    variance = b.emit("reduce_mean", b.emit("square", centred), dim=others)
    deviation = b.emit("sqrt", b.scale(variance, bias=op.attr("epsilon")))
    factor = b.emit("elementwise_div", op.input("Scale"), deviation)
    scaled = b.emit("elementwise_mul", centred, factor, axis=axis)
    y = b.emit("elementwise_add", scaled, op.input("Bias"), axis=axis)
    # A single value per channel passes through unchanged.
    count = b.emit("reduce_sum", b.emit("fill_any_like", x, value=1.0), dim=others)
    single = b.compare("equal", count, 1)
    change = b.emit("elementwise_mul", b.emit("elementwise_sub", x, y), single, axis=axis)
    b.emit("elementwise_add", y, change, out=out)
    return True


@_rewrite("fill_any_like")
def _fill_like(b: Builder, op: Op) -> bool:
    """Its value is a float32 in the file, which Paddle also wants to be finite."""
    x, out = _ends(op)
    if abs(op.attr("value")) <= 2**24:
        return False
    value = b.emit("fill_constant", shape=[1], dtype=int(b.dtype(x)), value=op.attr("value"))
    b.emit("elementwise_add", b.emit("fill_any_like", x, value=0.0), value, out=out)
    return True


@_rewrite("scale")
def _integer_scale(b: Builder, op: Op) -> bool:
    """A float32 attribute cannot hold a large integer."""
    x, out = _ends(op)
    steps = [("elementwise_mul", op.attr("scale")), ("elementwise_add", op.attr("bias"))]
    small = all(abs(value) <= 2**24 for _, value in steps)
    if small or b.dtype(x) in _FLOATS or op.input("ScaleTensor"):
        return False
    for last, (type, value) in enumerate(steps if op.attr("bias_after_scale") else steps[::-1]):
        number = b.emit("fill_constant", shape=[1], dtype=int(b.dtype(x)), value=value)
        x = b.emit(type, x, number, out=out if last else "")
    return True
