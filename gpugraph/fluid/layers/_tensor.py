"""Functions that make, rearrange and index tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpugraph.core.dtypes import var_type
from gpugraph.core.modes import state
from gpugraph.core.tensor import Parameter, Tensor, to_variable
from gpugraph.fluid._arguments import activate, integer, integers, number, stored
from gpugraph.fluid.initializer import Initializer
from gpugraph.fluid.param_attr import Attr, _create_parameter
from gpugraph.ops import checks, creation, indexing, methods, shapes, unary

__all__ = [
    "assign",
    "concat",
    "create_parameter",
    "expand",
    "expand_as",
    "fill_constant",
    "fill_constant_batch_size_like",
    "flatten",
    "gather",
    "gather_nd",
    "gaussian_random",
    "one_hot",
    "ones",
    "ones_like",
    "pad",
    "range",
    "reshape",
    "shape",
    "slice",
    "split",
    "squeeze",
    "stack",
    "strided_slice",
    "transpose",
    "uniform_random",
    "unsqueeze",
    "unstack",
    "zeros",
    "zeros_like",
]

#: Integers, one-element tensors, or a tensor of integers.
Sizes = Sequence[int | Tensor] | Tensor


def create_parameter(
    shape: Sequence[int],
    dtype: Any,
    name: str | None = None,
    attr: Attr = None,
    is_bias: bool = False,
    default_initializer: Initializer | None = None,
) -> Parameter | None:
    """A parameter that belongs to no layer."""
    owner = name or state.names("create_parameter")
    settings = name if attr is None else attr
    return _create_parameter(owner, shape, settings, dtype, is_bias, default_initializer)


def assign(input: Any, output: Tensor | None = None) -> Tensor:
    """A copy of a tensor or NumPy array, put into `output` if that is given."""
    source = to_variable(input, zero_copy=False) if isinstance(input, np.ndarray) else input
    return stored(unary.assign(source), output)


def fill_constant(
    shape: Sizes, dtype: Any, value: float, force_cpu: bool = False, out: Tensor | None = None
) -> Tensor:
    """A tensor whose every element is `value`."""
    filled = creation.fill_constant(
        shape=integers(shape), dtype=var_type(dtype), value=number(value)
    )
    return stored(filled, out)


def fill_constant_batch_size_like(
    input: Tensor,
    shape: Sequence[int],
    dtype: Any,
    value: float,
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
    force_cpu: bool = False,
) -> Tensor:
    """`fill_constant`, with one length taken from `input`."""
    sizes = integers(shape)
    sizes[checks.axis(output_dim_idx, len(sizes))] = -1
    return creation.fill_constant_batch_size_like(
        input,
        shape=sizes,
        dtype=var_type(dtype),
        value=number(value),
        input_dim_idx=input_dim_idx,
        output_dim_idx=output_dim_idx,
    )


def zeros(shape: Sizes, dtype: Any, force_cpu: bool = False) -> Tensor:
    """A tensor of zeros."""
    return fill_constant(shape, dtype, 0)


def ones(shape: Sizes, dtype: Any, force_cpu: bool = False) -> Tensor:
    """A tensor of ones."""
    return fill_constant(shape, dtype, 1)


def zeros_like(x: Tensor, out: Tensor | None = None) -> Tensor:
    """Zeros with the shape and dtype of `x`."""
    return stored(creation.fill_any_like(x, value=0), out)


def ones_like(x: Tensor, out: Tensor | None = None) -> Tensor:
    """Ones with the shape and dtype of `x`."""
    return stored(creation.fill_any_like(x, value=1), out)


def uniform_random(
    shape: Sizes, dtype: Any = "float32", min: float = -1.0, max: float = 1.0, seed: int = 0
) -> Tensor:
    """Uniform random numbers. A `seed` other than 0 gives the same ones at every call."""
    return creation.uniform_random(
        shape=integers(shape), dtype=var_type(dtype), min=number(min), max=number(max), seed=seed
    )


def gaussian_random(
    shape: Sizes, mean: float = 0.0, std: float = 1.0, seed: int = 0, dtype: Any = "float32"
) -> Tensor:
    """Normal random numbers. A `seed` other than 0 gives the same ones at every call."""
    return creation.gaussian_random(
        shape=integers(shape), dtype=var_type(dtype), mean=number(mean), std=number(std), seed=seed
    )


def reshape(
    x: Tensor,
    shape: Sizes,
    actual_shape: Tensor | None = None,
    act: str | None = None,
    inplace: bool = False,
    name: str | None = None,
) -> Tensor:
    """`x` under another shape, in which 0 copies that axis's length and -1 takes the rest.

    As in Paddle's dygraph mode, `actual_shape` and `inplace` have no effect.
    """
    return activate(shapes.reshape2(x, shape=integers(shape)), act)


def shape(input: Tensor) -> Tensor:
    """The lengths of the axes as an int32 tensor."""
    return shapes.shape_of(input)


def range(start: float | Tensor, end: float | Tensor, step: float | Tensor, dtype: Any) -> Tensor:
    """The numbers from `start` up to, but without, `end`."""

    def bound(value: float | Tensor) -> Tensor:
        if isinstance(value, Tensor):
            return methods.astype(value, dtype)
        return fill_constant([1], dtype, value)

    return creation.arange(bound(start), bound(end), bound(step))


def expand_as(x: Tensor, target_tensor: Tensor, name: str | None = None) -> Tensor:
    """`x` repeated along each axis to the shape of `target_tensor`."""
    return shapes.expand_as(x, target_tensor)


def gather_nd(input: Tensor, index: Tensor, name: str | None = None) -> Tensor:
    """The parts of `input` at the coordinates that the last axis of `index` holds."""
    return indexing.gather_nd(input, index)


def flatten(x: Tensor, axis: int = 1, name: str | None = None) -> Tensor:
    """A matrix, whose rows are the axes before `axis`."""
    return shapes.flatten2(x, axis=axis)


def squeeze(input: Tensor, axes: Sequence[int], name: str | None = None) -> Tensor:
    """Drop the given axes of length 1, or all of them for `[]`."""
    return shapes.squeeze2(input, axes=integers(axes))


def unsqueeze(input: Tensor, axes: int | Sizes, name: str | None = None) -> Tensor:
    """Insert axes of length 1, one after the other."""
    return shapes.unsqueeze2(input, axes=integers(axes))


def transpose(x: Tensor, perm: Sequence[int], name: str | None = None) -> Tensor:
    """`x` with its axes in the order `perm`."""
    return shapes.transpose2(x, axis=integers(perm))


def expand(x: Tensor, expand_times: Sizes, name: str | None = None) -> Tensor:
    """`x`, repeated along each axis."""
    return shapes.expand(x, expand_times=integers(expand_times))


def pad(
    x: Tensor, paddings: Sequence[int], pad_value: float = 0.0, name: str | None = None
) -> Tensor:
    """`x` with a border; `paddings` holds the widths before and after each axis."""
    return shapes.pad(x, paddings=integers(paddings), pad_value=number(pad_value))


def _listed(tensors: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def concat(input: Sequence[Tensor], axis: int | Tensor = 0, name: str | None = None) -> Tensor:
    """Join tensors along an axis that they have."""
    return shapes.concat(_listed(input), axis=integer(axis))


def stack(x: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    return shapes.stack(_listed(x), axis=axis)


def split(
    input: Tensor, num_or_sections: int | Sizes, dim: int | Tensor = -1, name: str | None = None
) -> list[Tensor]:
    """Cut into a number of equal parts, or into the given lengths, of which one may be -1."""
    if isinstance(num_or_sections, int | np.integer):
        return shapes.split(input, num=integer(num_or_sections), axis=integer(dim))
    return shapes.split(input, sections=integers(num_or_sections), axis=integer(dim))


def unstack(x: Tensor, axis: int = 0, num: int | None = None) -> list[Tensor]:
    """The slices along `axis`, without that axis."""
    if num is None and isinstance(x, Tensor):
        num = x.shape[checks.axis(axis, len(x._shape))]
    return shapes.unstack(x, axis=axis, num=num or 0)


def slice(input: Tensor, axes: Sequence[int], starts: Sizes, ends: Sizes) -> Tensor:
    """`input[start:end]` on each of `axes`."""
    return indexing.slice(input, axes=integers(axes), starts=integers(starts), ends=integers(ends))


def strided_slice(
    input: Tensor, axes: Sequence[int], starts: Sizes, ends: Sizes, strides: Sizes
) -> Tensor:
    """`input[start:end:stride]` on each of `axes`."""
    return indexing.strided_slice(
        input,
        axes=integers(axes),
        starts=integers(starts),
        ends=integers(ends),
        strides=integers(strides),
    )


def gather(input: Tensor, index: Tensor, overwrite: bool = True) -> Tensor:
    """The rows at `index`. Gradients of repeated rows add up, whatever `overwrite` says."""
    return indexing.gather(input, index)


def one_hot(input: Tensor, depth: int | Tensor, allow_out_of_range: bool = False) -> Tensor:
    """Float32 rows of length `depth`, in place of the last axis, which has length 1."""
    return indexing.one_hot(input, depth=integer(depth), allow_out_of_range=allow_out_of_range)
