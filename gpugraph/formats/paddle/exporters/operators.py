"""Gives each of our operators the kernel types, side outputs and attributes that Paddle wants."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from gpugraph.core.dtypes import VarType, numpy_dtype
from gpugraph.formats.paddle.exporters.builder import Builder, Inexpressible
from gpugraph.formats.paddle.exporters.layers import adaptive_maximum
from gpugraph.formats.paddle.program_desc import Floats, Long, Longs
from gpugraph.graph.program import Op
from gpugraph.ops.declare import OPERATORS

_NARROW = (VarType.BOOL, VarType.INT8, VarType.UINT8, VarType.INT16)
_INTEGERS = (*_NARROW, VarType.INT32, VarType.INT64)
#: Slots that Paddle 1.8 reads as int32.
_SIZES = frozenset(
    {"Shape", "ShapeTensor", "ExpandTimes", "expand_times_tensor", "SectionsTensorList", "K"}
    | {"SequenceLength"}
    | {"OutSize", "SizeTensor", "OutputShape", "Paddings", "depth_tensor", "MaxLenTensor"}
)
_INT64_ATTRIBUTES = frozenset(
    {("lookup_table_v2", "padding_idx"), ("arg_max", "axis"), ("arg_min", "axis")}
    | {("assign_value", "int64_values")}
    | {(type, "shape") for type in ("fill_constant", "uniform_random", "gaussian_random")}
)


def _upcast_for_kernel(b: Builder, op: Op) -> bool:
    """Compute in a type that the target has a kernel for, if it lacks this one."""
    made = op.type.startswith("fill_constant")
    sources = op.output_arg_names if made else op.input("X") or op.input_arg_names
    if not sources:
        return False
    dtype = b.dtype(sources[0])
    # Paddle 1.8 can cast to these types but not from them, so they cannot be widened either.
    if dtype in (VarType.INT8, VarType.INT16) and not (b.modern or made):
        raise Inexpressible(f"Paddle 1.8 cannot compute with {numpy_dtype(dtype)}")
    if op.type == "cast":
        return False
    has_kernel = b.modern and op.type == "deformable_conv_v1"
    kernels = OPERATORS[op.type].paddle_dtypes
    if dtype == VarType.FP64 and kernels == "float32" and not has_kernel:
        raise Inexpressible("Paddle has it only for float32")
    if kernels == "floats" and dtype in _INTEGERS:
        wide = VarType.FP64
    elif dtype in _NARROW and not (dtype == VarType.BOOL and kernels == "any"):
        wide = VarType.INT32
    else:
        return False
    kept = ("Ids", "Index", "Indices", "K", "Condition", "Label")
    inputs = {
        slot: [b.cast(n, wide) if b.dtype(n) == dtype and slot not in kept else n for n in names]
        for slot, names in op.inputs.items()
    }
    twins = {
        name: b.like(name, wide)
        for slot, names in op.outputs.items()
        for name in names
        if b.dtype(name) == dtype and slot != "Indices" and not _compares(op)
        if op.type != "accuracy"
    }
    outputs = {slot: [twins.get(n, n) for n in names] for slot, names in op.outputs.items()}
    b.add(Op(op.type, inputs, outputs, {**op.attrs, "dtype": int(wide)} if made else op.attrs))
    for name, twin in twins.items():
        b.cast(twin, dtype, out=name)
    return True


def _compares(op: Op) -> bool:
    return op.type.endswith(("equal", "_than"))


def _as_read(b: Builder, op: Op, slot: str, x: str) -> str:
    """Integers in the width that the kernel takes them to have."""
    if slot in _SIZES or (op.type, slot) == ("warpctc", "Label"):
        return b.cast(x, VarType.INT32) if b.dtype(x) == VarType.INT64 else x
    widen = OPERATORS[op.type].reads_int64 and b.dtype(x) == VarType.INT32
    return b.cast(x, VarType.INT64) if widen and slot not in ("W", "Out", "CustomDistAlias") else x


def with_kernel(b: Builder, op: Op) -> None:
    most = OPERATORS[op.type].paddle_axes[b.modern]
    if (rank := max(map(b.rank, op.input_arg_names + op.output_arg_names))) > most:
        raise Inexpressible(f"it has a tensor of {rank} axes, and Paddle takes at most {most}")
    inputs = {slot: [_as_read(b, op, slot, x) for x in names] for slot, names in op.inputs.items()}
    op = replace(op, inputs=inputs)
    if not _upcast_for_kernel(b, op):
        b.add(op)


def typed_attribute(op: Op, name: str, value: Any) -> Any:
    kind, long = OPERATORS[op.type].attributes[name], (op.type, name) in _INT64_ATTRIBUTES
    if kind == "Sequence[float]":
        return Floats(map(float, value))
    if kind in ("int", "Sequence[int]"):
        numbers = [int(n) for n in ([value] if kind == "int" else value)]
        if not long and not all(-(2**31) <= n < 2**31 for n in numbers):
            raise Inexpressible(f"{name} is {value}, which does not fit an int32")
        if kind == "int":
            return Long(value) if long else int(value)
        return Longs(numbers) if long else numbers
    return {"float": float, "bool": bool, "str": str}[kind](value)


def _attributes(b: Builder, op: Op) -> dict[str, Any]:
    attrs = {name: typed_attribute(op, name, value) for name, value in op.attrs.items()}
    if op.type.startswith("fill_constant"):
        # As text the value keeps every digit, but Paddle 1.8 cannot parse infinities.
        value, whole = op.attr("value"), op.attr("dtype") in _INTEGERS
        exact = math.isfinite(value) and float(np.float32(min(abs(value), 3e38))) != abs(value)
        if whole and b.modern and float(value) != value:
            raise Inexpressible(f"Paddle 2 would round the value {value}")
        attrs["str_value"] = repr(int(value) if whole else float(value)) if exact else ""
    elif op.type in ("slice", "strided_slice"):
        attrs["infer_flags"] = [-1 if len(op.input_arg_names) > 1 else 1] * len(attrs["axes"])
    elif op.type in ("conv2d", "conv2d_transpose", "conv3d", "conv3d_transpose"):
        attrs["use_cudnn"] = True
    elif op.type in ("clip", "pow", "pad") and b.dtype(op.output_arg_names[0]) != VarType.FP32:
        for name, value in op.attrs.items():
            if type(value) is int and float(np.float32(value)) != value:
                raise Inexpressible(f"{name} is {value}, which a float32 attribute cannot hold")
    if attrs.get("data_format") == "AnyLayout":
        attrs["data_format"] = "NCHW"
    if attrs.get("data_layout") == "AnyLayout":
        attrs["data_layout"] = "NCHW"
    return attrs


def _outputs(b: Builder, op: Op) -> dict[str, list[str]]:
    outputs = {slot: list(names) for slot, names in op.outputs.items()}
    result = op.output_arg_names[0]
    outputs |= {slot: op.input(source) for slot, source in OPERATORS[op.type].updates.items()}
    for slot in OPERATORS[op.type].outputs:
        if not outputs.get(slot.name):
            dtype = VarType.INT64 if slot.name == "Indices" else b.dtype(result)
            outputs[slot.name] = [b.like(result, dtype)]
    x = next(iter(op.input("X")), result)
    for name in OPERATORS[op.type].side_outputs.split():
        shape = {"XShape": (0, *b.shape(x)), "Mask": b.shape(x), "MidOut": b.shape(x)}.get(
            name, (-1,)
        )
        dtype = VarType.UINT8 if name == "Mask" else b.dtype(x)
        outputs.setdefault(name, [b.fresh("unused", shape, dtype)])
    return outputs


def _indexed_pool(b: Builder, op: Op) -> Op:
    """Paddle's pooling ignores `adaptive` when it takes maxima."""
    (out,) = op.output("Out")
    attrs = {name: op.attrs[name] for name in ("ksize", "global_pooling", "adaptive")}
    attrs |= {"strides": [1] * len(attrs["ksize"]), "paddings": [0] * len(attrs["ksize"])}
    outputs = {"Out": [out], "Mask": [b.like(out, VarType.INT32)]}
    return Op(f"max_{op.type}_with_index", op.inputs, outputs, attrs)


def finished(b: Builder, op: Op) -> Op:
    """`op` as the file states it."""
    is_seed = op.type.startswith("fill_constant") and b.seeds.issuperset(op.output_arg_names)
    if not (b.modern or is_seed) and any(0 in b.shape(name) for name in op.output_arg_names):
        raise Inexpressible("Paddle 1.8 has no empty tensors")
    op = Op(op.type, op.inputs, _outputs(b, op), _attributes(b, op))
    return _indexed_pool(b, op) if adaptive_maximum(op) else op
