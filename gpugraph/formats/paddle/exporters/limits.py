"""Keeps operators within the attributes and ranks that the target takes, or refuses them.

These rules run after the rewrites, on what those have spelled out too. Each limit was found by
trying edge values in Paddle 1.8.5, 2.6.2 and 3.3.1. A rule returns False if its operator is fine.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from gpugraph.core.dtypes import VarType, numpy_dtype
from gpugraph.formats.paddle.exporters.builder import Builder, Inexpressible
from gpugraph.formats.paddle.exporters.rewrites import (
    Rewrite,
    broadcast,
    input_and_output,
    with_attributes,
)
from gpugraph.graph.program import Op

_RULES: dict[str, list[Rewrite]] = {}
#: Attributes that must not be negative axes.
_AXES = {
    "cumsum": "axis",
    "layer_norm": "begin_norm_axis",
    "maxout": "axis",
    "spectral_norm": "dim",
    "transpose2": "axis",
}
_LARGEST_EPSILON = {"batch_norm": 1e-3, "instance_norm": 1e-3, "layer_norm": 1e-3, "group_norm": 1}
#: Attributes whose numbers must be above 0, and those that may also be 0.
_POSITIVE = {
    "anchor_generator": ("variances", "stride"),
    "lrn": ("k", "alpha", "beta"),
    "prior_box": ("variances",),
}
_NOT_NEGATIVE = {
    "prior_box": ("step_w", "step_h"),
    "retinanet_detection_output": ("keep_top_k",),
    **dict.fromkeys(("instance_norm", "layer_norm", "group_norm"), ("epsilon",)),
}


def _rule(*types: str) -> Callable[[Rewrite], Rewrite]:
    def register(function: Rewrite) -> Rewrite:
        for type in types:
            _RULES.setdefault(type, []).append(function)
        return function

    return register


def within_limits(b: Builder, op: Op) -> None:
    """Append `op`, or what stands for it. That is held to the limits in turn."""
    start = len(b.ops)
    if any(rule(b, op) for rule in _RULES.get(op.type, ())):
        made, b.ops = b.ops[start:], b.ops[:start]
        for each in made:
            within_limits(b, each)
    else:
        b.add(op)


def _restated(b: Builder, op: Op, **attrs: Any) -> bool:
    return any(op.attr(k) != v for k, v in attrs.items()) and with_attributes(b, op, **attrs)


def _through(
    b: Builder, op: Op, slots: tuple[str, ...], to: Callable[[str], str], **attrs: Any
) -> bool:
    """Run `op` on inputs that `to` has reshaped. Its results take the first one's shape again."""
    inputs = {**op.inputs, **{slot: [to(n) for n in op.input(slot)] for slot in slots}}
    (first,), outputs = inputs[slots[0]], {}
    for slot, (name,) in op.outputs.items():
        outputs[slot] = [b.like(first, b.dtype(name))]
    b.add(Op(op.type, inputs, outputs, {**op.attrs, **attrs}))
    for slot, (name,) in op.outputs.items():
        b.emit("reshape2", outputs[slot], b.emit("shape", op.input(slots[0])), out=name)
    return True


# Attributes


@_rule(*_POSITIVE, *_NOT_NEGATIVE)
def _signs(b: Builder, op: Op) -> bool:
    for table, least in ((_POSITIVE, 1), (_NOT_NEGATIVE, 0)):
        for name in table.get(op.type, ()):
            if np.any(np.sign(np.float32(op.attr(name))) < least):
                wanted = "above 0" if least else "at least 0"
                raise Inexpressible(f"{name} is {op.attr(name)}, but Paddle wants {wanted}")
    return False


@_rule(*_AXES)
def _axes(b: Builder, op: Op) -> bool:
    name = _AXES[op.type]
    axes, rank = np.array(op.attr(name), int), b.rank(op.input_arg_names[0]) or 1
    return _restated(b, op, **{name: np.where(axes < 0, axes % rank, axes).tolist()})


@_rule(
    *(f"{how}_batch_size_like" for how in ("fill_constant", "uniform_random", "gaussian_random"))
)
def _batch_axes(b: Builder, op: Op) -> bool:
    source = op.attr("input_dim_idx") % b.rank(op.input_arg_names[0])
    target = op.attr("output_dim_idx") % len(op.attr("shape"))
    return _restated(b, op, input_dim_idx=source, output_dim_idx=target)


@_rule("flip", "reverse")
def _mirrored_axes(b: Builder, op: Op) -> bool:
    (x, out), name = input_and_output(op), "dims" if op.type == "flip" else "axis"
    axes = sorted({axis % b.rank(x) for axis in op.attr(name)})
    return _restated(b, op, **{name: axes}) if axes else bool(b.emit("assign", x, out=out))


@_rule("affine_channel", "conv3d", "conv3d_transpose", "pool3d")
def _layout(b: Builder, op: Op) -> bool:
    """Each has its own words for channels first and last."""
    if op.type == "affine_channel":
        return op.attr("data_layout") == "AnyLayout" and with_attributes(b, op, data_layout="NHWC")
    names = ("NCHW", "NHWC") if op.type == "conv3d_transpose" else ("NCDHW", "NDHWC")
    return _restated(b, op, data_format=names[op.attr("data_format").endswith("C")])


@_rule("pool2d", "pool3d", "max_pool2d_with_index", "max_pool3d_with_index")
def _unused_windows(b: Builder, op: Op) -> bool:
    """Paddle checks, and even uses, the settings that a pooling has no need of."""
    count = b.rank(op.input("X")[0]) - 2
    ones, zeros = [1] * count, [0] * count
    if op.attr("global_pooling"):
        return _restated(b, op, ksize=ones, strides=ones, paddings=zeros, adaptive=False)
    if op.attr("adaptive"):
        return _restated(b, op, strides=ones, paddings=zeros)
    implied = op.has_attr("padding_algorithm") and op.attr("padding_algorithm") != "EXPLICIT"
    return implied and _restated(b, op, paddings=zeros)


@_rule(*_LARGEST_EPSILON)
def _epsilon(b: Builder, op: Op) -> bool:
    epsilon, most = op.attr("epsilon"), _LARGEST_EPSILON[op.type]
    if 0 <= epsilon <= most:
        return False
    if op.type == "batch_norm":  # only one with stored statistics comes this far
        slot, moved, epsilon = "Variance", b.scale(op.input("Variance")[0], bias=epsilon), 0.0
    elif math.isfinite(epsilon):
        # Scaling the input by s scales the variance by s², and a power of two rounds nothing.
        shrink = 0.5 ** math.ceil(math.log(epsilon / most, 4))
        slot, moved, epsilon = "X", b.scale(op.input("X")[0], shrink), epsilon * shrink**2
    else:
        raise Inexpressible(f"epsilon is {epsilon}")
    b.add(Op(op.type, {**op.inputs, slot: [moved]}, op.outputs, {**op.attrs, "epsilon": epsilon}))
    return True


@_rule("clip")
def _clip(b: Builder, op: Op) -> bool:
    """Paddle wants floats, and bounds that are in order and that float32 tells apart."""
    (x, out), bounds = input_and_output(op), (op.attr("min"), op.attr("max"))
    dtype = numpy_dtype(b.dtype(x))
    with np.errstate(over="ignore"):
        low, high = np.array(bounds, np.float32).tolist()
    if len(op.input_arg_names) > 1 or (
        dtype.kind == "f" and low < high and (dtype != np.float64 or (low, high) == bounds)
    ):
        return False
    for type, bound in zip(("elementwise_max", "elementwise_min"), bounds, strict=True):
        if dtype.kind != "f":
            bound = int(min(max(bound, np.iinfo(dtype).min), np.iinfo(dtype).max))
        limit = b.number(bound, b.dtype(x))
        x = b.emit(type, x, limit, out=out if type == "elementwise_min" else "")
    return True


@_rule("add_position_encoding")
def _position_encoding(b: Builder, op: Op) -> bool:
    (x, out), alpha, beta = input_and_output(op), op.attr("alpha"), op.attr("beta")
    if min(alpha, beta) >= 0:
        return False
    sign = math.copysign(1, beta)
    b.scale(b.emit(op.type, b.scale(x, alpha * sign), beta=abs(beta)), sign, out=out)
    return True


@_rule("box_coder")
def _float64_variances(b: Builder, op: Op) -> bool:
    """Paddle misreads the attribute for float64 boxes."""
    (priors,), given = op.input("PriorBox"), op.attr("variance")
    if b.dtype(priors) != VarType.FP64 or not given or op.input("PriorBoxVar"):
        return False
    row = b.emit("assign_value", shape=[4], dtype=int(VarType.FP32), fp32_values=given)
    inputs = {**op.inputs, "PriorBoxVar": [broadcast(b, b.cast(row, VarType.FP64), priors)]}
    b.add(Op(op.type, inputs, op.outputs, {**op.attrs, "variance": []}))
    return True


@_rule("maxout", "temporal_shift")
def _unchanged(b: Builder, op: Op) -> bool:
    x, out = input_and_output(op)
    idle = op.attr("groups") == 1 if op.type == "maxout" else op.attr("shift_ratio") == 0
    return idle and bool(b.emit("assign", x, out=out))


@_rule("deformable_conv", "deformable_conv_v1")
def _image_by_image(b: Builder, op: Op) -> bool:
    """The step must divide the batch size; with a larger one, Paddle 1.8 gives zeros."""
    return _restated(b, op, im2col_step=1)


@_rule("crop_tensor")
def _offsets(b: Builder, op: Op) -> bool:
    rank = b.rank(op.input("X")[0])
    return not op.attr("offsets") and _restated(b, op, offsets=[0] * rank)


@_rule("sequence_mask")
def _computed_length(b: Builder, op: Op) -> bool:
    return op.attr("maxlen") == 0 and _restated(b, op, maxlen=-1)


@_rule("split")
def _one_way_to_split(b: Builder, op: Op) -> bool:
    return _restated(b, op, sections=[]) if op.attr("num") > 0 else _restated(b, op, num=0)


@_rule("deformable_conv", "deformable_conv_v1", "grid_sampler", "maxout", "nce", "nll_loss")
@_rule("max_pool2d_with_index", "max_pool3d_with_index")
@_rule("prior_box", "spectral_norm", "temporal_shift")
def _refused(b: Builder, op: Op) -> bool:
    attrs = op.all_attrs()
    match op.type:
        case _ if len(attrs.get("paddings", ())) != len(attrs.get("strides", ())):
            raise Inexpressible("Paddle takes one padding for each axis")
        case "grid_sampler" if not b.modern:
            image, grid = b.shape(*op.input("X"))[2:], b.shape(*op.input("Grid"))[1:3]
            if min(*image, *grid) >= 0 and image != grid:
                raise Inexpressible("Paddle 1.8 wants a grid of the image's size")
        case "maxout" if attrs["axis"] not in (1, 3):
            raise Inexpressible("Paddle takes the channels from axis 1 or 3")
        case "nce" if len(attrs["custom_neg_classes"]) not in (0, attrs["num_neg_samples"]):
            raise Inexpressible("Paddle wants num_neg_samples of custom_neg_classes")
        case "nll_loss" if attrs["reduction"] == "none" and b.read & {*op.output("Total_weight")}:
            raise Inexpressible("Paddle gives no total weight without a reduction")
        case "prior_box" if any(map(np.greater_equal, attrs["min_sizes"], attrs["max_sizes"])):
            raise Inexpressible("Paddle wants each of max_sizes to be above its min_size")
        case "spectral_norm" if attrs["dim"] > 1:
            raise Inexpressible("Paddle takes a dim of 0 or 1")
        case "temporal_shift" if attrs["shift_ratio"] >= 0.5:
            raise Inexpressible("Paddle wants a shift_ratio below 0.5")
    return False


# Ranks


@_rule(*(f"reduce_{how}" for how in ("sum", "mean", "prod", "max", "min", "all", "any")))
def _reduction_of_rows(b: Builder, op: Op) -> bool:
    """Paddle 1.8 reduces some of five or six axes wrongly, and says nothing."""
    x, out = input_and_output(op)
    if b.modern or (rank := b.rank(x)) <= 4:
        return False
    axes = sorted({axis % rank for axis in op.attr("dim")})
    kept = [] if op.attr("reduce_all") else [axis for axis in range(rank) if axis not in axes]
    if not kept:
        total = b.emit(op.type, b.emit("reshape2", x, shape=[-1]), reduce_all=True)
        b.emit("reshape2", total, out=out, shape=[1] * b.rank(out))
        return True
    turned = b.emit("transpose2", x, axis=kept + axes)
    totals = b.emit(op.type, b.emit("flatten2", turned, axis=len(kept)), dim=[1])
    sizes = b.part(b.emit("shape", turned), 0, 0, len(kept))
    if op.attr("keep_dim"):
        b.emit("unsqueeze2", b.emit("reshape2", totals, sizes), out=out, axes=axes)
    else:
        b.emit("reshape2", totals, sizes, out=out)
    return True


@_rule("layer_norm")
def _norm_of_everything(b: Builder, op: Op) -> bool:
    if op.attr("begin_norm_axis") > 0:
        return False
    return _through(b, op, ("X",), lambda x: _as(b, x, 1, -1), begin_norm_axis=1)


@_rule("group_norm", "instance_norm")
def _norm_of_images(b: Builder, op: Op) -> bool:
    """The kernels take their input to be images, whatever its rank."""
    (x,) = op.input("X")
    if b.rank(x) == 4:
        return False
    if op.attrs.get("data_layout") != "NHWC":
        return _through(b, op, ("X",), lambda x: _as(b, x, 0, 0, -1, 1))
    if (channels := b.shape(x)[-1]) < 0:
        raise Inexpressible("the number of channels is not fixed")
    return _through(b, op, ("X",), lambda x: _as(b, x, 0, -1, 1, channels))


def _as(b: Builder, x: str, *shape: int) -> str:
    return b.emit("reshape2", x, shape=list(shape))


@_rule("dropout", "log_loss", "margin_rank_loss", "rank_loss", "shard_index")
@_rule("teacher_student_sigmoid_loss")
def _column(b: Builder, op: Op) -> bool:
    """These work on each element, but want a column; dropout takes all but a vector."""
    shape = b.shape(op.input_arg_names[0])
    if len(shape) > 1 if op.type == "dropout" else shape[1:] == (1,):
        return False
    return _through(b, op, tuple(s for s in op.inputs if op.input(s)), lambda x: _as(b, x, -1, 1))


@_rule("bpr_loss", "cross_entropy", "one_hot")
def _single_row(b: Builder, op: Op) -> bool:
    if b.rank(op.input("X")[0]) > 1:
        return False
    rows = {slot: [_as(b, op.input(slot)[0], 1, -1)] for slot in ("X", "Label") if op.input(slot)}
    ((slot, (out,)),) = op.outputs.items()
    row = b.fresh("tmp", (1, *b.shape(out)), b.dtype(out))
    b.add(replace(op, inputs={**op.inputs, **rows}, outputs={slot: [row]}))
    b.emit("reshape2", row, out=out, shape=[-1])
    return True


@_rule("edit_distance", "linspace", "range")
def _no_spare_axes(b: Builder, op: Op) -> bool:
    shape = (0, -1) if op.type == "edit_distance" else (-1,)
    inputs = {
        slot: [_as(b, x, *shape) if b.rank(x) > len(shape) else x for x in names]
        for slot, names in op.inputs.items()
    }
    if changed := any(inputs[slot] != op.input(slot) for slot in inputs):
        b.add(replace(op, inputs=inputs))
    return changed


@_rule("shuffle_channel")
def _shuffle_of_any_type(b: Builder, op: Op) -> bool:
    """Paddle's kernel moves four bytes for each element, whatever its size."""
    (x, out), group = input_and_output(op), op.attr("group")
    if b.dtype(x) == VarType.FP32:
        return False
    rows = b.emit("unsqueeze2", _as(b, x, 0, 0, -1), axes=[1])
    turned = b.emit("transpose2", _as(b, rows, 0, group, -1, 0), axis=[0, 2, 1, 3])
    b.emit("reshape2", turned, b.emit("shape", x), out=out)
    return True
