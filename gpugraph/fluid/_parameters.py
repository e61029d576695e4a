"""The parameters of the standard layers, for both the classes and the `fluid.layers` functions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Protocol

from gpugraph.backends.precision import HALVES
from gpugraph.core.dtypes import array_dtype
from gpugraph.core.lod import inherit
from gpugraph.core.modes import state
from gpugraph.core.tensor import Tensor
from gpugraph.errors import ArgumentError, ArgumentTypeError, ShapeError
from gpugraph.fluid._arguments import activate, extents, integers
from gpugraph.fluid.initializer import Constant, Initializer, Normal
from gpugraph.fluid.param_attr import Attr, ParamAttr, _create_parameter
from gpugraph.ops import checks
from gpugraph.ops.math import binary, products
from gpugraph.ops.sequence import lod_sequences
from gpugraph.ops.tensor import indexing, shapes
from gpugraph.static import naming

#: One number for all the axes of an image or volume, or one for each.
Extent = int | Sequence[int]


class Create(Protocol):
    """`Layer.create_parameter`, or its like for a function."""

    def __call__(
        self,
        shape: Sequence[int],
        attr: Attr,
        dtype: Any,
        is_bias: bool = False,
        default_initializer: Initializer | None = None,
    ) -> Any: ...


def creator(kind: str, name: str | None = None) -> Create:
    """Makes the parameters of one call of a function."""
    owner = naming.owner(kind, name) if state.place is None else name or state.names(kind)

    def create(
        shape: Sequence[int],
        attr: Attr,
        dtype: Any,
        is_bias: bool = False,
        default_initializer: Initializer | None = None,
    ) -> Any:
        return _create_parameter(owner, shape, attr, dtype, is_bias, default_initializer)

    return create


def require(owner: str, **attrs: Any) -> None:
    for name, attr in attrs.items():
        if attr is False:
            raise ArgumentError(f"{owner}: {name} cannot be False")


def shape_of(owner: str, x: Any, lowest: int, highest: int | None = None) -> tuple[int, ...]:
    """The shape of an input that parameters are sized by."""
    if not isinstance(x, Tensor):
        raise ArgumentTypeError(
            f"{owner}: the input must be a Tensor, got {type(x).__name__}; "
            "make one with to_variable"
        )
    meaning = f"{lowest} axes" if highest else f"at least {lowest} axes"
    checks.rank(f"{owner}: the input", x, lowest, highest, meaning)
    return x._shape


def finish(x: Tensor, bias: Tensor | None, axis: int, act: str | None) -> Tensor:
    if bias is not None:
        x = binary.elementwise_add(x, bias, axis=axis)
    return activate(x, act)


def at_least_single(dtype: Any) -> Any:
    """The type of a norm's parameters."""
    return "float32" if array_dtype(dtype) in HALVES else dtype


# Convolution


def filters(
    create: Create,
    channels: int,
    count: int,
    size: Sequence[int],
    groups: int | None,
    attr: Attr,
    dtype: Any,
    transposed: bool = False,
) -> Any:
    groups = 1 if groups is None else groups
    for name, number in (("num_channels", channels), ("num_filters", count)):
        checks.sizes(f"{name} with groups", [number, groups], 1)
        if number % groups:
            raise ArgumentError(f"{name} is {number}, expected a multiple of groups, {groups}")
    if transposed:
        return create([channels, count // groups, *size], attr, dtype)
    initializer = Normal(0.0, math.sqrt(2 / max(channels * math.prod(size), 1)))
    return create([count, channels // groups, *size], attr, dtype, False, initializer)


def filter_size_for(
    output_size: Any,
    image: Sequence[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
) -> list[int]:
    """The filter with which a transposed convolution turns `image` into `output_size`."""
    if not output_size:
        raise ArgumentError("give filter_size or output_size")
    sides = paddings if len(paddings) > len(image) else [n for n in paddings for _ in (0, 1)]
    return [
        (out - (image[i] - 1) * strides[i] + sum(sides[2 * i : 2 * i + 2]) - 1) // dilations[i] + 1
        for i, out in enumerate(extents("output_size", output_size, len(image)))
    ]


# Fully connected layers and tables


def as_list(inputs: Any) -> list[Any]:
    return list(inputs) if isinstance(inputs, list | tuple) else [inputs]


def fc_widths(owner: str, inputs: Any, axis: int) -> list[int]:
    found = [shape_of(owner, x, 2) for x in as_list(inputs)]
    if not found or any(not 0 < abs(axis) < len(shape) for shape in found):
        raise ShapeError(
            f"{owner}: num_flatten_dims is {axis}, which does not split inputs of shapes "
            f"{[list(shape) for shape in found]} in two"
        )
    return [math.prod(shape[axis:]) for shape in found]


def fc_weights(create: Create, widths: list[int], size: int, attr: Any, dtype: Any) -> list[Any]:
    attrs = as_list(attr)
    if len(attrs) not in (1, len(widths)):
        raise ArgumentError(f"param_attr has {len(attrs)} items for {len(widths)} inputs")
    attrs *= len(widths) // len(attrs)
    return [create([width, size], each, dtype) for width, each in zip(widths, attrs, strict=True)]


def fully_connected(
    inputs: Any, weights: Sequence[Tensor], bias: Tensor | None, axis: int, act: str | None
) -> Tensor:
    """The sum of each input, flattened at `axis`, times its weight."""
    inputs = as_list(inputs)
    if len(inputs) != len(weights):
        raise ArgumentError(f"got {len(inputs)} inputs for {len(weights)} weights")
    terms = [
        products.mul(x, weight, x_num_col_dims=axis if axis > 0 else axis + len(x.shape))
        for x, weight in zip(inputs, weights, strict=True)
    ]
    return finish(binary.sum(terms) if len(terms) > 1 else terms[0], bias, -1, act)


def padding_row(owner: str, size: Any, is_distributed: bool, padding_idx: int | None) -> int:
    """Check a table's arguments, and give `padding_idx` as the operator takes it."""
    shape = integers(size)
    if len(shape) != 2:
        raise ArgumentError(f"{owner}: size is {size}, expected [vocabulary, width]")
    if is_distributed:
        raise ArgumentError(f"{owner}: is_distributed needs a parameter server")
    if padding_idx is not None and not -shape[0] <= padding_idx < shape[0]:
        raise ArgumentError(f"{owner}: padding_idx {padding_idx} is not one of {shape[0]} rows")
    return -1 if padding_idx is None else int(padding_idx) % shape[0]


def look_up_column(
    owner: str, table: Tensor, ids: Tensor, padding_idx: int, is_sparse: bool
) -> Tensor:
    """The older lookup, in which the rows replace a last axis of length 1."""
    shape = shape_of(owner, ids, 1)
    if shape[-1] != 1:
        raise ShapeError(f"{owner}: the ids have shape {list(shape)}, expected a last axis of 1")
    if len(shape) > 1:
        ids = shapes.squeeze2(ids, axes=[len(shape) - 1])
    rows = indexing.lookup_table_v2(table, ids, padding_idx=padding_idx, is_sparse=is_sparse)
    return rows if len(shape) > 1 else shapes.reshape2(rows, shape=[-1])


# Norms


def constant(create: Create, shape: Sequence[int], attr: Attr, dtype: Any) -> Tensor:
    """A parameter that takes no gradient."""
    parameter: Tensor = create(shape, attr, dtype)
    parameter.stop_gradient = True
    return parameter


def running_statistics(
    create: Create, channels: int, names: Sequence[str | None], dtype: Any, averaged: bool
) -> list[Tensor]:
    """Batch norm's mean and variance."""
    attrs = (
        ParamAttr(name, Constant(value), trainable=False, do_model_average=averaged)
        for name, value in zip(names, (0.0, 1.0), strict=True)
    )
    return [constant(create, [channels], attr, dtype) for attr in attrs]


def singular_vectors(create: Create, shape: Sequence[int], dim: int, dtype: Any) -> list[Tensor]:
    """Where spectral norm's power iteration starts."""
    height = shape[checks.axis(dim, len(shape))]
    lengths = height, math.prod(shape) // max(height, 1)
    return [constant(create, [n], Normal(0.0, 1.0), dtype) for n in lengths]


def keeping_lod(out: Tensor, source: Tensor) -> Tensor:
    """`out` with the LoD of `source`, which in dygraph mode ordinary operators do not pass on."""
    inherit([out], [source])
    return out


def convolved(
    x: Tensor, weight: Tensor, bias: Any, size: int, start: int, stride: int, act: str | None
) -> Tensor:
    """A convolution along each sequence of `x`, with its bias and activation."""
    out = lod_sequences.sequence_conv(
        x, weight, contextLength=size, contextStart=start, contextStride=stride
    )
    return keeping_lod(finish(out, bias, 1, act), out)
